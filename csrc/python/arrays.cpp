#include "python/arrays.h"

#include <algorithm>

namespace py = pybind11;

namespace shoal {
namespace {

constexpr int kDense = py::array::c_style | py::detail::npy_api::NPY_ARRAY_ALIGNED_;

bool is_dense(const py::array& array) { return (array.flags() & kDense) == kDense; }

struct Range {
  uintptr_t begin, end;
  bool written;
};

Range range(const void* data, size_t bytes, bool written = false) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  return {begin, begin + bytes, written};
}

}  // namespace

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

void require_writable(const py::array& array, const char* what) {
  if (!is_dense(array) || !array.writeable()) {
    throw Error(concat(what, " must be a writable, C-contiguous array"));
  }
}

py::array readable(py::array array) {
  return is_dense(array) ? std::move(array) : array.attr("copy")().cast<py::array>();
}

bool partly_overlap(const py::array& a, const py::array& b) {
  const Range x = range(a.data(), a.nbytes()), y = range(b.data(), b.nbytes());
  return x.begin < y.end && y.begin < x.end && (x.begin != y.begin || x.end != y.end);
}

py::array ArrayCall::add(py::array input, py::handle output, int group_size) {
  const DType dtype = element_type(input);
  input = readable(std::move(input));
  const int extra = collective.kind == Kind::kAllGather;
  const auto shape = [&] {
    std::vector<py::ssize_t> dimensions(extra, group_size);
    dimensions.insert(dimensions.end(), input.shape(), input.shape() + input.ndim());
    return dimensions;
  };
  if (!output.is_none() && !py::isinstance<py::array>(output)) {
    throw Error("out must be a NumPy array, or a list of them for a list of inputs");
  }
  py::array result = output.is_none() ? py::array(input.dtype(), shape())
                                      : py::reinterpret_borrow<py::array>(output);
  if (!output.is_none()) {
    require_writable(result, "out");
    if (element_type(result) != dtype || result.ndim() != input.ndim() + extra ||
        (extra && result.shape(0) != group_size) ||
        !std::equal(input.shape(), input.shape() + input.ndim(), result.shape() + extra)) {
      py::list wanted;
      for (py::ssize_t dimension : shape()) wanted.append(dimension);
      throw Error(
          py::str("out must be {} of shape {}, not {} of shape {}")
              .format(input.dtype(), py::tuple(wanted), result.dtype(), result.attr("shape")));
    }
    if (partly_overlap(input, result)) input = input.attr("copy")();
  }
  collective.add(input.data(), result.mutable_data(), dtype, input.shape(), input.ndim());
  arrays.reserve(2);
  arrays.push_back(std::move(input));
  arrays.push_back(result);
  return result;
}

void ArrayCall::require_separate(int group_size) const {
  const size_t copies = collective.kind == Kind::kAllGather ? group_size : 1;
  std::vector<Range> ranges;
  for (const Buffer& buffer : collective.buffers) {
    const size_t bytes = buffer.count * size_of(buffer.dtype);
    if (bytes == 0) continue;
    ranges.push_back(range(buffer.output, copies * bytes, true));
    if (buffer.input != buffer.output) ranges.push_back(range(buffer.input, bytes));
  }
  std::sort(ranges.begin(), ranges.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  uintptr_t used_to = 0, written_to = 0;
  for (const Range& next : ranges) {
    if (next.begin < (next.written ? used_to : written_to)) {
      throw Error("an array in out shares memory with another array of the list");
    }
    used_to = std::max(used_to, next.end);
    if (next.written) written_to = std::max(written_to, next.end);
  }
}

}  // namespace shoal
