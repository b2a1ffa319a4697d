// Arrays of other libraries, by version 1 of the DLPack standard (dmlc.github.io/dlpack).
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "kernels/queue.h"

namespace shoal {

// Where an array's elements are.
struct View {
  size_t count() const;
  size_t bytes() const { return count() * size_of(dtype); }

  pybind11::object owner;  // keeps the elements and the shape alive
  void* data;
  DType dtype;
  const int64_t* shape;
  size_t rank;
  bool dense;  // one aligned block, in row-major order
  bool writable;
};

// Brings the GPU arrays of one call onto one stream.
class DeviceImporter {
 public:
  // Nothing, if `object` is not an array on a GPU. Work on the stream of device() then follows the
  // work that made the array.
  std::optional<View> import(pybind11::handle object);

  // That of the first array, with its library's current stream if the library tells it.
  const Device& device() const { return device_; }

  // Whether the arrays' libraries will run their later work on that stream too.
  bool is_callers_stream() const { return callers_stream_; }

 private:
  void claim(int index, void* stream);

  Device device_;
  bool callers_stream_ = true;
};

}  // namespace shoal
