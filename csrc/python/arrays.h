// Python's arrays as native buffers: NumPy's on the host, and any library's on a GPU.
#pragma once

#include <pybind11/numpy.h>

#include "collectives/collective.h"
#include "python/dlpack.h"

namespace shoal {

struct Array : View {
  std::string describe() const;
  bool matches(const Array& other) const;  // in type and shape

  pybind11::object object;
};

// The arrays of one call, which are all on one device. It keeps them alive.
class Arrays {
 public:
  // The array, or a copy of it if native code cannot read it as one block, or if it shares memory
  // with `written` without being the same elements. Other objects go through numpy.asarray.
  Array read(pybind11::handle object, const Array* written = nullptr);
  // Throws unless native code can write to it as one block.
  Array write(pybind11::handle object, const char* what);
  // A new array, from the library of `like`.
  Array make(const Array& like, DType dtype, const std::vector<int64_t>& shape);

  const Device& device() const { return importer_.device(); }

  // Ends a call's work, so that the caller's next step sees its results.
  void hand_over(Queue& queue) const {
    importer_.is_callers_stream() ? queue.flush() : queue.finish();
  }

 private:
  Array view(pybind11::handle object);
  Array keep(Array array);

  DeviceImporter importer_;
  bool any_on_host_ = false;
  std::vector<pybind11::object> kept_;
};

// Throws if writing one buffer of a list would change another.
void require_separate(const Collective& call, const char* what);

// A collective on arrays.
struct ArrayCall {
  // `output` is an array or None. Returns the array that will hold the result.
  pybind11::object add(pybind11::handle input, pybind11::handle output);

  Collective collective;
  Arrays arrays;
};

}  // namespace shoal
