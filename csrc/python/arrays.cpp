#include "python/arrays.h"

#include <pybind11/stl.h>

#include <algorithm>

namespace py = pybind11;

namespace shoal {
namespace {

constexpr int kDense = py::array::c_style | py::detail::npy_api::NPY_ARRAY_ALIGNED_;

struct Range {
  uintptr_t begin, end;
  bool written;
};

Range range(const void* data, size_t bytes, bool written = false) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  return {begin, begin + bytes, written};
}

bool partly_overlap(const Array& a, const Array& b) {
  const Range x = range(a.data, a.bytes()), y = range(b.data, b.bytes());
  return x.begin < y.end && y.begin < x.end && (x.begin != y.begin || x.end != y.end);
}

DType element_type(const py::array& array) {
  const py::dtype type = array.dtype();
  // Reading a type's name runs Python code, so look up each of NumPy's type numbers only once.
  static std::vector<std::pair<int, DType>> known;
  if (type.byteorder() == '>') {
    throw Error("cannot use a big-endian array: convert it with astype(x.dtype.newbyteorder('='))");
  }
  for (const auto& [number, dtype] : known) {
    if (number == type.num()) return dtype;
  }
  const DType dtype = parse_dtype(type.attr("name").cast<std::string>());
  return known.emplace_back(type.num(), dtype).second;
}

std::string describe_array(DType dtype, const std::vector<int64_t>& shape) {
  return py::str("{} of shape {}").format(name(dtype), py::tuple(py::cast(shape)));
}

py::object on_devices(const char* function) {
  return py::module_::import("shoal.comm.devices").attr(function);
}

}  // namespace

std::string Array::describe() const { return describe_array(dtype, {shape, shape + rank}); }

bool Array::matches(const Array& other) const {
  return dtype == other.dtype &&
         std::equal(shape, shape + rank, other.shape, other.shape + other.rank);
}

Array Arrays::read(py::handle object, const Array* written) {
  Array array = view(object);
  if (!array.dense || (written && partly_overlap(array, *written))) {
    array = view(any_on_host_ ? array.object.attr("copy")() : on_devices("copy")(array.object));
  }
  return keep(std::move(array));
}

Array Arrays::write(py::handle object, const char* what) {
  Array array = view(object);
  if (!array.object.is(object) || !array.dense || !array.writable) {
    throw Error(concat(what, " must be a writable, C-contiguous array"));
  }
  return keep(std::move(array));
}

Array Arrays::make(const Array& like, DType dtype, const std::vector<int64_t>& shape) {
  if (!any_on_host_) {
    const auto other = dtype == like.dtype ? std::nullopt : std::optional(name(dtype));
    return keep(view(on_devices("empty")(like.object, shape, other)));
  }
  const py::dtype type = dtype == like.dtype
                             ? py::reinterpret_borrow<py::array>(like.object).dtype()
                             : py::dtype(std::string(name(dtype)));
  return keep(view(py::array(type, shape)));
}

Array Arrays::view(py::handle given) {
  auto object = py::reinterpret_borrow<py::object>(given);
  std::optional<View> found;
  if (!py::isinstance<py::array>(object) && !(found = importer_.import(object))) {
    object = py::module_::import("numpy").attr("asarray")(object);
  }
  if (!found) {
    const auto array = py::reinterpret_borrow<py::array>(object);
    found = {array,
             const_cast<void*>(array.data()),
             element_type(array),
             array.shape(),
             static_cast<size_t>(array.ndim()),
             (array.flags() & kDense) == kDense,
             array.writeable()};
    any_on_host_ = true;
  }
  if (any_on_host_ && !device().is_host()) {
    throw Error("one call cannot take arrays both on the host and on a GPU");
  }
  return {std::move(*found), std::move(object)};
}

Array Arrays::keep(Array array) {
  if (kept_.empty()) kept_.reserve(2);
  kept_.push_back(array.owner);
  return array;
}

void require_separate(const Collective& call, const char* what) {
  std::vector<Range> ranges;
  for (const Buffer& buffer : call.buffers) {
    const size_t bytes = buffer.bytes();
    if (bytes == 0) continue;
    ranges.push_back(range(buffer.output, call.output_count(bytes), true));
    if (buffer.input != buffer.output) ranges.push_back(range(buffer.input, bytes));
  }
  std::sort(ranges.begin(), ranges.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  uintptr_t used_to = 0, written_to = 0;
  for (const Range& next : ranges) {
    if (next.begin < (next.written ? used_to : written_to)) {
      throw Error(concat(what, " shares memory with another array of the list"));
    }
    used_to = std::max(used_to, next.end);
    if (next.written) written_to = std::max(written_to, next.end);
  }
}

py::object ArrayCall::add(py::handle given, py::handle output) {
  std::optional<Array> result;
  if (!output.is_none()) result = arrays.write(output, "out");
  const Array input = arrays.read(given, result ? &*result : nullptr);
  if (collective.kind == Kind::kSend) {
    result = input;
  } else if (!result || collective.has_blocks() || !result->matches(input)) {
    const auto shape = collective.has_blocks()
                           ? collective.output_shape(input.shape, input.rank)
                           : std::vector<int64_t>(input.shape, input.shape + input.rank);
    if (!result) result = arrays.make(input, input.dtype, shape);
    if (result->dtype != input.dtype ||
        !std::equal(shape.begin(), shape.end(), result->shape, result->shape + result->rank)) {
      throw Error(
          concat("out must be ", describe_array(input.dtype, shape), ", not ", result->describe()));
    }
  }
  collective.add(input.data, collective.kind == Kind::kSend ? nullptr : result->data, input.dtype,
                 input.shape, input.rank);
  collective.device = arrays.device();
  return std::move(result->object);
}

}  // namespace shoal
