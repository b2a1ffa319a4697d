// Lets code that works on the host's memory serve a call whose buffers are on a GPU.
#pragma once

#include "collectives/collective.h"
#include "kernels/mirror.h"

namespace shoal {

// Returns what `body` returns for the same call on the host. A buffer may have no output.
template <class Body>
double through_host(const Collective& call, Mirror& mirror, const Body& body) {
  if (call.device.is_host()) return body(call);
  Collective copy = call;
  copy.device = {};
  double result;
  mirror.run(call.device, [&] {
    for (Buffer& buffer : copy.buffers) {
      const size_t read = buffer.bytes();
      const size_t written = call.output_count(buffer.count) * size_of(buffer.dtype);
      if (buffer.input == buffer.output && read == written) {
        buffer.input = buffer.output = mirror.update(buffer.output, read);
      } else {
        buffer.input = mirror.read(buffer.input, read);
        if (buffer.output) buffer.output = mirror.write(buffer.output, written);
      }
    }
    result = body(copy);
  });
  return result;
}

}  // namespace shoal
