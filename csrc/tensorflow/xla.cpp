// The ops under XLA: each compiles to one custom call, which runs the same native code.
#include "tensorflow/compilers.h"
#include "xla/ffi/api/ffi.h"
#include "xla/hlo/builder/xla_builder.h"
#include "xla/shape_util.h"

namespace xla::ffi {
// From xla/ffi/ffi_api.h, which cannot be included beside the external FFI header.
const XLA_FFI_Api* GetXlaFfiApi();
}  // namespace xla::ffi

namespace shoal {
namespace {

namespace ffi = xla::ffi;
using tensorflow::OpKernelConstruction;
using tensorflow::XlaOpKernelContext;

constexpr char kCommunicateTarget[] = "shoal_communicate";
constexpr char kBlendTarget[] = "shoal_blend";
constexpr char kDotTarget[] = "shoal_dot";
constexpr char kCastTarget[] = "shoal_cast";

// An attribute of a custom call, in MLIR's syntax. The handler gets it as Bytes.
using Bytes = ffi::Span<const int8_t>;
std::string bytes_attribute(const char* name, const void* data, size_t length) {
  std::string text = concat(name, " = array<i8");
  for (size_t i = 0; i < length; ++i) {
    text += concat(i == 0 ? ": " : ", ", int{static_cast<const int8_t*>(data)[i]});
  }
  return text + ">";
}

std::string attributes(const std::vector<DType>& types, const Communication* settings = nullptr) {
  return concat(bytes_attribute("types", types.data(), types.size()), ", ",
                bytes_attribute("settings", settings, settings ? sizeof *settings : 0));
}

// Builds a custom call. Layouts are fixed as row-major, so that every rank's bytes line up.
class CustomCall {
 public:
  explicit CustomCall(XlaOpKernelContext* context) : builder_(context->builder()) {}

  xla::Shape add_operand(xla::XlaOp operand) {
    const auto shape = builder_->GetShape(operand);
    require(shape.status());
    if (!shape->is_static()) throw Error("under XLA, a tensor's shape must not depend on data");
    operands_.push_back(operand);
    return operand_shapes_.emplace_back(
        xla::ShapeUtil::MakeShapeWithDescendingLayout(shape->element_type(), shape->dimensions()));
  }

  void add_result(const xla::Shape& shape) { result_shapes_.push_back(shape); }

  // Adds an operand, and a result that may overwrite it.
  void add_in_place(xla::XlaOp operand) {
    aliases_.push_back({{static_cast<int64_t>(result_shapes_.size())}, {operands_.size(), {}}});
    add_result(add_operand(operand));
  }

  xla::XlaOp emit(const char* target, const std::string& attributes, bool has_side_effect) {
    return xla::CustomCallWithLayout(
        builder_, target, operands_, xla::ShapeUtil::MakeTupleShape(result_shapes_),
        operand_shapes_, concat("{", attributes, "}"), has_side_effect, aliases_, nullptr,
        xla::CustomCallSchedule::SCHEDULE_NONE, xla::CustomCallApiVersion::API_VERSION_TYPED_FFI);
  }

 private:
  xla::XlaBuilder* builder_;
  std::vector<xla::XlaOp> operands_;
  std::vector<xla::Shape> operand_shapes_, result_shapes_;
  std::vector<std::pair<xla::ShapeIndex, std::pair<int64_t, xla::ShapeIndex>>> aliases_;
};

class CommunicateCompiler {
 public:
  explicit CommunicateCompiler(OpKernelConstruction* context)
      : communication_(context),
        types_(element_types(context, "E")),
        overwrite_(attribute<bool>(context, "overwrite")) {}

  void run(XlaOpKernelContext* context) {
    const int count = types_.size();
    CustomCall call(context);
    const Collective collective = communication_.empty_call();
    Communication settings = communication_;
    settings.size = collective.size;
    std::vector<tensorflow::XlaResource*> variables;
    for (int i = 0; i < count; ++i) {
      const bool is_variable = context->input_type(i) == tensorflow::DT_RESOURCE;
      if (is_variable) require(context->GetResourceInput(i, &variables.emplace_back()));
      const xla::XlaOp input = is_variable ? variables.back()->value() : context->Input(i);
      if (collective.has_blocks()) {
        const xla::Shape shape = call.add_operand(input);
        const auto given = shape.dimensions();
        call.add_result(xla::ShapeUtil::MakeShapeWithDescendingLayout(
            shape.element_type(), collective.output_shape(given.data(), given.size())));
      } else if (!communication_.has_results()) {
        call.add_operand(input);
      } else if (overwrite_) {
        call.add_in_place(input);
      } else {
        call.add_result(call.add_operand(input));
      }
    }
    call.add_operand(context->Input(count));
    call.add_result(xla::ShapeUtil::MakeShape(xla::F64, {}));
    call.add_result(xla::ShapeUtil::MakeShape(xla::F64, {2}));
    call.add_result(xla::ShapeUtil::MakeShape(xla::F64, {}));

    // XLA drops control edges. Passing one variable through each call keeps their order.
    tensorflow::XlaResource* order;
    require(context->GetResourceInput(count + 1, &order));
    call.add_in_place(order->initialized() ? order->value()
                                           : xla::ConstantR0<int64_t>(context->builder(), 0));
    const xla::XlaOp results =
        call.emit(kCommunicateTarget, attributes(types_, &settings), /*has_side_effect=*/true);
    int taken = 0;
    const auto next = [&] { return xla::GetTupleElement(results, taken++); };
    for (size_t i = 0; i < variables.size() && communication_.has_results(); ++i) {
      require(context->AssignVariable(i, variables[i]->type(), next()));
    }
    for (int i = 0; i < context->num_outputs(); ++i) context->SetOutput(i, next());
    require(context->AssignVariable(count + 1, tensorflow::DT_INT64, next()));
  }

 private:
  Communication communication_;
  std::vector<DType> types_;
  bool overwrite_;
};

class BlendCompiler {
 public:
  explicit BlendCompiler(OpKernelConstruction* context) : types_(element_types(context)) {}

  void run(XlaOpKernelContext* context) {
    const int count = types_.size();
    CustomCall call(context);
    for (int i = 0; i < count; ++i) {
      require_same_shape("blend", context->InputShape(i), context->InputShape(count + i));
      call.add_operand(context->Input(i));
    }
    // Over y, because x is usually a variable's value, which XLA would have to copy first.
    for (int i = 0; i < count; ++i) call.add_in_place(context->Input(count + i));
    for (int i = 0; i < 2; ++i) call.add_operand(xla::Reshape(context->Input(2 * count + i), {}));
    const xla::XlaOp results =
        call.emit(kBlendTarget, attributes(types_), /*has_side_effect=*/false);
    for (int i = 0; i < count; ++i) context->SetOutput(i, xla::GetTupleElement(results, i));
  }

 private:
  std::vector<DType> types_;
};

class DotCompiler {
 public:
  explicit DotCompiler(OpKernelConstruction* context) : types_(element_types(context)) {}

  void run(XlaOpKernelContext* context) {
    const int count = types_.size();
    CustomCall call(context);
    for (int i = 0; i < count; ++i) {
      require_same_shape("multiply", context->InputShape(i), context->InputShape(count + i));
    }
    for (int i = 0; i < 2 * count; ++i) call.add_operand(context->Input(i));
    call.add_result(xla::ShapeUtil::MakeShape(xla::F64, {count}));
    const xla::XlaOp results = call.emit(kDotTarget, attributes(types_), /*has_side_effect=*/false);
    context->SetOutput(0, xla::GetTupleElement(results, 0));
  }

 private:
  std::vector<DType> types_;
};

class CastCompiler {
 public:
  explicit CastCompiler(OpKernelConstruction* context) : types_(cast_types(context)) {}

  void run(XlaOpKernelContext* context) {
    const int count = context->num_inputs();
    CustomCall call(context);
    for (int i = 0; i < count; ++i) {
      call.add_result(xla::ShapeUtil::ChangeElementType(call.add_operand(context->Input(i)),
                                                        context->output_xla_type(i)));
    }
    const xla::XlaOp results =
        call.emit(kCastTarget, attributes(types_), /*has_side_effect=*/false);
    for (int i = 0; i < count; ++i) context->SetOutput(i, xla::GetTupleElement(results, i));
  }

 private:
  std::vector<DType> types_;
};

SHOAL_REGISTER_COMPILER("ShoalCommunicate", CommunicateCompiler);
SHOAL_REGISTER_COMPILER("ShoalBlend", BlendCompiler);
SHOAL_REGISTER_COMPILER("ShoalDot", DotCompiler);
SHOAL_REGISTER_COMPILER("ShoalCast", CastCompiler);

// On a GPU, XLA keeps single numbers in the device's memory too.
struct Arguments {
  ffi::AnyBuffer buffer(size_t i) const { return *operands.get<ffi::AnyBuffer>(i); }
  const void* operand(size_t i) const { return buffer(i).untyped_data(); }
  size_t count(size_t i) const { return buffer(i).element_count(); }
  double number(size_t i) const {
    double value;
    transfer(device, &value, operand(i), sizeof value);
    return value;
  }
  void* result(size_t i) const { return (*results.get<ffi::AnyBuffer>(i))->untyped_data(); }

  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  Device device;
};

ffi::Error to_ffi(const absl::Status& status) {
  if (status.ok()) return ffi::Error::Success();
  return {ffi::ErrorCode::kFailedPrecondition, std::string(status.message())};
}

void communicate(const Arguments& arguments, Bytes types, Bytes settings) {
  Communication communication;
  std::memcpy(&communication, settings.begin(), sizeof communication);
  const Device& device = arguments.device;
  Collective call = communication.empty_call(device);
  for (size_t i = 0; i < types.size(); ++i) {
    const ffi::AnyBuffer input = arguments.buffer(i);
    call.add(input.untyped_data(), communication.has_results() ? arguments.result(i) : nullptr,
             static_cast<DType>(types[i]), input.dimensions().begin(), input.dimensions().size());
  }
  std::vector<double> numbers(arguments.count(types.size()));
  transfer(device, numbers.data(), arguments.operand(types.size()),
           numbers.size() * sizeof(double));
  double number, norms[2], sequence;
  communication.run(call, numbers.data(), numbers.size(), {&number, norms, &sequence}, {});
  const size_t end = arguments.results.size();
  transfer(device, arguments.result(end - 4), &number, sizeof number);
  transfer(device, arguments.result(end - 3), norms, sizeof norms);
  transfer(device, arguments.result(end - 2), &sequence, sizeof sequence);
}

template <auto kBody>
void run_local(const Arguments& arguments, Bytes codes, Bytes) {
  std::vector<DType> types;
  for (int8_t code : codes) types.push_back(static_cast<DType>(code));
  kBody(arguments, types);
}

template <auto kBody>
ffi::Error on_host(ffi::RemainingArgs operands, ffi::RemainingRets results, Bytes types,
                   Bytes settings) {
  return to_ffi(guarded([&] { kBody({operands, results, {}}, types, settings); }));
}

template <auto kBody>
ffi::Error on_gpu(ffi::RemainingArgs operands, ffi::RemainingRets results, Bytes types,
                  Bytes settings, int32_t ordinal, void* stream) {
  return to_ffi(guarded([&] { kBody({operands, results, {ordinal, stream}}, types, settings); }));
}

auto bind_lists() {
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<Bytes>("types").Attr<Bytes>(
      "settings");
}

auto bind_lists_and_stream() {
  return bind_lists().Ctx<ffi::DeviceOrdinal>().Ctx<ffi::PlatformStream<void*>>();
}

#define SHOAL_REGISTER_HANDLER(target, body)                                     \
  XLA_FFI_DEFINE_HANDLER(target##OnHost, on_host<body>, bind_lists());           \
  XLA_FFI_DEFINE_HANDLER(target##OnGpu, on_gpu<body>, bind_lists_and_stream());  \
  XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), target, "Host", target##OnHost); \
  XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), target, "CUDA", target##OnGpu)

SHOAL_REGISTER_HANDLER(kCommunicateTarget, communicate);
SHOAL_REGISTER_HANDLER(kBlendTarget, run_local<blend_lists<Arguments>>);
SHOAL_REGISTER_HANDLER(kDotTarget, run_local<dot_lists<Arguments>>);
SHOAL_REGISTER_HANDLER(kCastTarget, run_local<cast_lists<Arguments>>);

}  // namespace
}  // namespace shoal
