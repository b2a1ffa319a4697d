#include "python/kernels.h"

#include "python/arrays.h"

namespace py = pybind11;

namespace shoal {
namespace {

void require_matching(const char* verb, const Array& x, const Array& y) {
  if (!x.matches(y))
    throw Error(concat("cannot ", verb, " ", x.describe(), " with ", y.describe()));
}

template <class Body>
void enqueue(const Arrays& arrays, const Body& body) {
  const py::gil_scoped_release released;
  const auto queue = Queue::open(arrays.device());
  body(*queue);
  arrays.hand_over(*queue);
}

}  // namespace

void blend_arrays(const py::list& xs, const py::list& ys, double a, double b) {
  Arrays arrays;
  Collective list;
  std::vector<Buffer>& pairs = list.buffers;
  for (size_t i = 0; i < xs.size(); ++i) {
    const Array x = arrays.write(xs[i], "the array to blend into"), y = arrays.read(ys[i], &x);
    require_matching("blend", x, y);
    numeric_index(x.dtype);
    pairs.push_back({y.data, x.data, x.count(), x.dtype});
  }
  // The host blends one pair after another, and a GPU all at once.
  if (!arrays.device().is_host()) require_separate(list, "an array to blend into");
  enqueue(arrays, [&](Queue& queue) {
    for (const auto& [y, x, count, dtype] : pairs) queue.blend(dtype, x, a, x, b, y, count);
  });
}

py::array dot_arrays(const py::list& xs, const py::list& ys) {
  Arrays arrays;
  std::vector<std::pair<Array, Array>> pairs;
  for (size_t i = 0; i < xs.size(); ++i) {
    const Array x = arrays.read(xs[i]);
    require_matching("multiply", x, pairs.emplace_back(x, arrays.read(ys[i])).second);
  }
  py::array_t<double> products(pairs.size());
  if (pairs.empty()) return products;
  double* const result = products.mutable_data();
  const int64_t bytes = products.nbytes();
  // As bytes, because a library may have no float64.
  auto* const sums = static_cast<double*>(arrays.make(pairs[0].first, DType::kUInt8, {bytes}).data);
  enqueue(arrays, [&](Queue& queue) {
    double* sum = sums;
    for (const auto& [x, y] : pairs) queue.dot(x.dtype, sum++, x.data, y.data, x.count());
    queue.flush();
    transfer(arrays.device(), result, sums, bytes);
  });
  return products;
}

py::list cast_arrays(const py::list& xs, std::string_view dtype) {
  const DType to = parse_dtype(dtype);
  Arrays arrays;
  std::vector<Buffer> casts;
  py::list results;
  for (const py::handle object : xs) {
    const Array x = arrays.read(object), result = arrays.make(x, to, {x.shape, x.shape + x.rank});
    casts.push_back({x.data, result.data, x.count(), x.dtype});
    results.append(result.object);
  }
  enqueue(arrays, [&](Queue& queue) {
    for (const auto& [x, result, count, from] : casts) queue.cast(to, result, from, x, count);
  });
  return results;
}

}  // namespace shoal
