#include "transport/cuda_ipc.h"

#include "cuda/runtime.h"

namespace shoal {
namespace {

// Each message costs a launch and a wait for the stream, so a GPU's messages must be far longer.
constexpr size_t kScale = 64;

}  // namespace

CudaIpc::CudaIpc(SharedMemory& host, const Device& device) : host_(host), outboxes_(size()) {
  if (size() == 1) return;
  outboxes_[rank()] = allocate(device, kScale * Region::kOutboxBytes);
  const std::vector<cuda::Handle> handles = share_with_all(host, cuda::share(outboxes_[rank()]));
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank()) outboxes_[peer] = cuda::open(device, handles[peer]);
  }
}

Limits CudaIpc::limits() const {
  const Limits host = host_.limits();
  return {kScale * host.staging_bytes, kScale * host.message_overhead, host.messages_per_peer,
          kScale * host.segment_bytes};
}

std::byte* CudaIpc::reserve(const std::vector<int>& peers, size_t bytes) {
  return image_of(host_.reserve(peers, (bytes + kScale - 1) / kScale));
}

Message CudaIpc::receive(int peer) {
  Message message = host_.receive(peer);
  message.data = image_of(message.data);
  return message;
}

std::byte* CudaIpc::image_of(const std::byte* stand_in) const {
  // Less a line, because an empty message's stand-in may be the first byte of the next outbox.
  const size_t offset = stand_in - host_.outboxes() - kCacheLine;
  return outboxes_[offset / Region::kOutboxBytes].get() + offset % Region::kOutboxBytes * kScale;
}

}  // namespace shoal
