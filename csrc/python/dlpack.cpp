#include "python/dlpack.h"

#include <functional>
#include <numeric>

namespace py = pybind11;
using namespace py::literals;

namespace shoal {
namespace {

// The standard's structures, as far as Shoal reads them.
struct Tensor {
  std::byte* data;
  int32_t device_type, device_index;
  int32_t rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;  // before version 1.2, null strides mean row-major
  uint64_t byte_offset;
};

struct VersionedTensor {
  uint32_t major, minor;
  void* context;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

// What a type offers as __dlpack_c_exchange_api__: no Python code runs, and it tells the stream.
struct ExchangeApi {
  uint32_t major, minor;
  void *previous, *allocate;
  int (*export_tensor)(PyObject*, VersionedTensor**);
  void *import_tensor, *borrow_tensor;
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

constexpr int32_t kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13;
constexpr uint8_t kComplex = 5;
constexpr uint64_t kReadOnly = 1, kCopied = 2;
constexpr uintptr_t kLegacyStream = 1;  // how __dlpack__ names the null stream

bool is_on_gpu(int32_t device_type) {
  if (device_type == kCpu || device_type == kCudaHost) return false;
  if (device_type == kCuda || device_type == kCudaManaged) return true;
  throw Error(concat("cannot use an array on a device of DLPack type ", device_type,
                     ": Shoal runs on CPUs and CUDA GPUs"));
}

DType dtype_of(const Tensor& tensor) {
  // Indexed by the standard's type codes, which start with integers.
  constexpr std::string_view kKinds[] = {"int", "uint", "float", "", "bfloat", "complex", "bool"};
  if (tensor.type_code < std::size(kKinds) && tensor.lanes == 1) {
    const std::string_view kind = kKinds[tensor.type_code];
    for (size_t i = 0; i < std::size(kDTypeNames) && !kind.empty(); ++i) {
      if (8 * kDTypeSizes[i] == tensor.bits && kDTypeNames[i].substr(0, kind.size()) == kind) {
        return static_cast<DType>(i);
      }
    }
  }
  throw Error(concat("cannot use ", int{tensor.bits}, "-bit elements of DLPack type ",
                     int{tensor.type_code}));
}

View view_of(py::object owner, const Tensor& tensor, bool writable) {
  View view{std::move(owner), tensor.data + tensor.byte_offset, dtype_of(tensor),
            tensor.shape,     static_cast<size_t>(tensor.rank), true,
            writable};
  int64_t step = 1;
  for (int axis = tensor.rank; tensor.strides && axis-- > 0; step *= tensor.shape[axis]) {
    view.dense &= tensor.shape[axis] == 1 || tensor.strides[axis] == step;
  }
  view.dense &= reinterpret_cast<uintptr_t>(view.data) % size_of(view.dtype) == 0;
  view.dense |= view.count() == 0;
  return view;
}

View view_of(py::object owner, const VersionedTensor& exported) {
  if (exported.major != 1) throw Error(concat("cannot read DLPack version ", exported.major));
  return view_of(std::move(owner), exported.tensor, !(exported.flags & (kReadOnly | kCopied)));
}

const ExchangeApi* exchange_api(py::handle object) {
  static const py::handle name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const py::object capsule = py::getattr(py::type::handle_of(object), name, py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* api = py::reinterpret_borrow<py::capsule>(capsule).get_pointer<ExchangeApi>();
  return api->major == 1 ? api : nullptr;
}

}  // namespace

size_t View::count() const {
  return std::accumulate(shape, shape + rank, size_t{1}, std::multiplies<size_t>());
}

std::optional<View> DeviceImporter::import(py::handle object) {
  if (const ExchangeApi* api = exchange_api(object)) {
    VersionedTensor* exported;
    if (api->export_tensor(object.ptr(), &exported) != 0) throw py::error_already_set();
    py::capsule owner(exported, [](void* pointer) {
      auto* tensor = static_cast<VersionedTensor*>(pointer);
      if (tensor->deleter) tensor->deleter(tensor);
    });
    const Tensor& tensor = exported->tensor;
    if (!is_on_gpu(tensor.device_type)) return std::nullopt;
    void* stream;
    if (api->current_stream(tensor.device_type, tensor.device_index, &stream) != 0) {
      throw py::error_already_set();
    }
    claim(tensor.device_index, stream);
    // Only __dlpack__ refuses a complex view whose conjugation is still pending.
    if (stream == device_.stream && tensor.type_code != kComplex)
      return view_of(std::move(owner), *exported);
  }

  if (!py::hasattr(object, "__dlpack_device__")) return std::nullopt;
  const py::tuple place = object.attr("__dlpack_device__")();
  if (!is_on_gpu(py::int_(place[0]))) return std::nullopt;
  claim(py::int_(place[1]), nullptr);
  callers_stream_ = false;
  const uintptr_t stream = std::max(reinterpret_cast<uintptr_t>(device_.stream), kLegacyStream);
  // The capsule stays unconsumed, so its own destructor releases the array.
  const py::capsule capsule =
      object.attr("__dlpack__")("stream"_a = stream, "max_version"_a = py::make_tuple(1, 0));
  if (capsule.name() == std::string_view("dltensor")) {  // which does not say if it is writable
    return view_of(capsule, *capsule.get_pointer<Tensor>(), false);
  }
  return view_of(capsule, *capsule.get_pointer<VersionedTensor>());
}

void DeviceImporter::claim(int index, void* stream) {
  if (device_.is_host()) device_ = {index, stream};
  if (index != device_.index) {
    throw Error(concat("the arrays of one call must be on one GPU, not on ", device_.index, " and ",
                       index));
  }
}

}  // namespace shoal
