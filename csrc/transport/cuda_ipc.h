// The transport for GPU memory between the workers of one host.
//
// Each rank has an outbox on its GPU, which the others open by CUDA IPC. It is an enlarged image of
// the rank's outbox on the host: a message's data is at kScale times the offset of a small stand-in
// there. So the host's transport does all the signalling, waiting and reuse of space, and no kernel
// waits for another process. The caller finishes its kernels before it sends or releases.
#pragma once

#include "kernels/queue.h"
#include "transport/shared_memory.h"

namespace shoal {

class CudaIpc final : public Transport {
 public:
  // Every rank makes one, at the same point of a collective that has begun on `host`.
  CudaIpc(SharedMemory& host, const Device& device);

  int rank() const override { return host_.rank(); }
  int size() const override { return host_.size(); }
  Limits limits() const override;
  Traffic sent() const override { return host_.sent(); }
  uint64_t bytes_sent_to(int peer) const override { return host_.bytes_sent_to(peer); }
  void begin(const Signature& signature, const Cancelled& cancelled) override {
    host_.begin(signature, cancelled);
  }
  std::byte* reserve(const std::vector<int>& peers, size_t bytes) override;
  void send(const std::vector<int>& peers, size_t bytes, double weight) override {
    host_.send(peers, bytes, weight);
  }
  Message receive(int peer) override;
  void release(int peer) override { host_.release(peer); }
  void forward(int peer, const std::vector<int>& peers, size_t bytes, double weight) override {
    host_.forward(peer, peers, bytes, weight);
  }
  void abort(const std::string& reason) override { host_.abort(reason); }
  std::unique_ptr<Transport> for_gpu(const Device& device) override {
    return host_.for_gpu(device);
  }

 private:
  std::byte* image_of(const std::byte* stand_in) const;

  SharedMemory& host_;
  std::vector<Memory> outboxes_;  // by rank
};

}  // namespace shoal
