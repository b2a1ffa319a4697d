// The transport between the workers of one host. Each rank writes its messages into its own outbox,
// a ring of fixed size, and tells each receiver where they are. A message with many receivers is
// written once. A receiver reduces straight into a message and forwards it, so its cache lines
// cross between cores once for each hop.
#pragma once

#include <deque>

#include "transport/region.h"
#include "transport/transport.h"

namespace shoal {

class SharedMemory : public Transport {
 public:
  SharedMemory(std::shared_ptr<Region> region, int rank);

  int rank() const override { return rank_; }
  int size() const override { return region_->settings().size; }
  Limits limits() const override;
  Traffic sent() const override;
  uint64_t bytes_sent_to(int peer) const override { return peers_[peer].bytes_sent; }
  void begin(const Signature& signature, const Cancelled& cancelled) override;
  std::byte* reserve(const std::vector<int>& peers, size_t bytes) override;
  void send(const std::vector<int>& peers, size_t bytes, double weight) override;
  Message receive(int peer) override;
  void release(int peer) override;
  void forward(int peer, const std::vector<int>& peers, size_t bytes, double weight) override;
  bool idle(int peer, const Cancelled& cancelled) final;
  void abort(const std::string& reason) override;
  void check_group() const final;
  std::unique_ptr<Transport> for_gpu(const Device& device) override;

  const std::byte* outboxes() const { return region_->outboxes(); }
  Region& region() const { return *region_; }
  void count_waiting(Nanoseconds time) { nanoseconds_waited_ += time.count(); }

 protected:
  // Between the checks of a long wait.
  static constexpr std::chrono::milliseconds kNap{50};

  // For a transport that reaches some ranks in another way. A wait calls progress() between its
  // first polls, and then doze(), which returns after kNap or when `ready` may have become true.
  virtual void progress() {}
  virtual void doze(const std::function<bool()>& ready, Clock::time_point start);
  // For idle(): the test, and the longest sleep between two tests.
  virtual bool has_message(int peer);
  virtual Nanoseconds idle_pause(int /*peer*/) const { return 4 * kNap; }

  // Waits for what `peer` does by the end of the collective `during`.
  void await_peer(int peer, const Signature& during, const std::function<bool()>& ready);
  // Waits for what will come whatever the other ranks do.
  void await_surely(const std::function<bool()>& ready);
  void check_signature(int peer, const Signature& theirs);
  void count_sent(const std::vector<int>& peers, size_t bytes);
  const Signature& signature() const { return signature_; }

 private:
  struct Peer {
    uint64_t sent = 0;
    uint64_t known_released = 0;  // of those sent; a lower bound that saves reading the lane
    std::atomic<uint64_t> bytes_sent = 0;
    uint64_t received = 0;
    uint32_t current = 0;  // the offset of the message that receive() last returned
  };

  struct Envelope;

  // Offsets count cache lines from the first outbox.
  Envelope& envelope(uint32_t offset) const;
  uint32_t offset_of(uint64_t position) const;
  void post(uint32_t offset, const std::vector<int>& peers, size_t bytes);
  void advance(int peer);
  uint64_t sequence_here(const Signature& signature) const;
  template <class Ready>
  void await(int peer, uint64_t sequence, const Ready& ready);
  template <class Ready>
  void await_slowly(int peer, uint64_t sequence, const Ready& ready, Clock::time_point start);
  bool has_left(int peer, uint64_t sequence) const;
  void check_members();
  void check_cycle(const Wait& wait);
  std::optional<Signature> announced_here(int peer) const;
  std::string describe_stall(int peer, double seconds) const;
  [[noreturn]] void fail_exited(int peer);
  [[noreturn]] void fail(const std::string& reason, int exited_rank = -1);

  const std::shared_ptr<Region> region_;
  const int rank_;
  const size_t ring_bytes_;
  const bool crowded_;  // more workers than cores
  std::vector<Peer> peers_;
  // Positions count bytes since the start; modulo the ring's length, they are places in the outbox.
  std::deque<uint64_t> in_use_;  // messages that may still have readers, oldest first
  uint64_t next_position_ = 0;
  Signature signature_{};
  uint32_t long_waits_ = 0;
  const Cancelled* cancelled_ = nullptr;
  std::atomic<uint64_t> bytes_sent_ = 0;
  std::atomic<uint64_t> messages_sent_ = 0;
  std::atomic<uint64_t> nanoseconds_waited_ = 0;
};

}  // namespace shoal
