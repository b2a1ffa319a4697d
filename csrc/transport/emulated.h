// A transport that takes as long as an emulated network would, and changes nothing else.
//
// The data moves at the speed of the base transport, in virtual time: each message is stamped with
// when it would arrive, and what a rank sends leaves once the same segment's earlier messages have
// arrived. At the end of a pass the rank sleeps until the clock has caught up. So however much data
// a long link would hold, the size of the outboxes does not limit it, and the time that the real
// work takes is hidden.
#pragma once

#include <atomic>

#include "transport/transport.h"
#include "transport/virtual_network.h"

namespace shoal {

class Emulated final : public Transport {
 public:
  // `base` outlives it.
  explicit Emulated(Transport& base) : base_(base) {}

  // Every rank calls it between the same two collectives. Without a network, only the next four
  // may be used, and they return at once.
  void set_network(std::shared_ptr<VirtualNetwork> network);

  // These four may be called from any thread.
  // A slow worker takes the extra time of what it has computed so far.
  void stretch(const Cancelled& cancelled);
  // Before a communication, it takes its delay as well.
  void dawdle(const Cancelled& cancelled);
  // Waits until `peer` has a request for some bytes, and returns when its answer will have arrived.
  double ask(int peer, size_t bytes, const Cancelled& cancelled);
  void sleep_until(double time, const Cancelled& cancelled);

  int rank() const override { return base_.rank(); }
  int size() const override { return base_.size(); }
  Limits limits() const override { return base_.limits(); }
  Traffic sent() const override { return base_.sent(); }
  uint64_t bytes_sent_to(int peer) const override { return base_.bytes_sent_to(peer); }
  bool is_emulated() const override { return true; }
  void begin(const Signature& signature, const Cancelled& cancelled) override;
  void turn_to(size_t segment) override;
  std::byte* reserve(const std::vector<int>& peers, size_t bytes) override {
    return base_.reserve(peers, bytes);
  }
  void send(const std::vector<int>& peers, size_t bytes, double weight) override;
  Message receive(int peer) override;
  void release(int peer) override;
  void forward(int peer, const std::vector<int>& peers, size_t bytes, double weight) override;
  void flush() override;
  void abort(const std::string& reason) override { base_.abort(reason); }
  std::unique_ptr<Transport> for_gpu(const Device&) override { return nullptr; }

 private:
  void start_pass();
  void stamp(const std::vector<int>& peers, size_t bytes);

  Transport& base_;
  std::shared_ptr<VirtualNetwork> network_;  // replaced atomically, for the store
  std::atomic<double> computing_since_ = 0;
  std::atomic<uint64_t> fetches_ = 0;

  const Cancelled* cancelled_ = nullptr;
  std::vector<uint64_t> sent_, received_;  // messages, by peer
  uint64_t passes_ = 0;
  double start_ = 0, end_ = 0;  // of the pass
  std::vector<double> clocks_;  // by segment: when all that this rank has received of it arrives
  size_t segment_ = 0;
};

}  // namespace shoal
