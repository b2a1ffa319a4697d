// How the executor moves bytes. Messages from one rank to another arrive in the order sent.
#pragma once

#include <functional>
#include <vector>

#include "kernels/queue.h"
#include "transport/clock.h"
#include "transport/signature.h"

namespace shoal {

// Asked now and then during a long wait. Returning true ends the wait, and the group with it.
using Cancelled = std::function<bool()>;

struct Message {
  std::byte* data;
  double weight;   // of the contributions that the data holds
  bool exclusive;  // no other rank reads it, so it may be overwritten and forwarded
};

// The same on every rank. A sender that stays within these never waits for its receivers.
struct Limits {
  size_t staging_bytes;      // for the messages that it wrote, until every reader releases them
  size_t message_overhead;   // staging bytes beyond a message's own
  size_t messages_per_peer;  // unreleased messages
  size_t segment_bytes;      // the message size that moves data fastest
  size_t depth = 4;          // segments to keep under way
  size_t lag = 1;            // stages' worth of other work between sending a message and needing it
};

struct Traffic {
  uint64_t bytes = 0;
  uint64_t messages = 0;
  Nanoseconds waiting{};  // for other ranks

  Traffic operator-(const Traffic& earlier) const {
    return {bytes - earlier.bytes, messages - earlier.messages, waiting - earlier.waiting};
  }
};

// Used by one thread at a time, apart from abort() and the counts. Any wait throws Error once the
// group has failed.
class Transport {
 public:
  // Adds up float32 or float64 values over some ranks, who all call it.
  using OwnSum = std::function<void(void* data, size_t count, DType type)>;

  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual Limits limits() const = 0;
  virtual Traffic sent() const = 0;
  virtual uint64_t bytes_sent_to(int peer) const = 0;
  virtual bool is_emulated() const { return false; }  // then no data may go round it

  // Opens a collective. Its messages carry `signature`, and receive() accepts no other.
  // `cancelled` must outlive the collective.
  virtual void begin(const Signature& signature, const Cancelled& cancelled) = 0;

  // Names the segment of the pass that the next messages belong to.
  virtual void turn_to(size_t /*segment*/) {}

  // Returns memory for the next message, which the caller fills and then sends to `peers`.
  virtual std::byte* reserve(const std::vector<int>& peers, size_t bytes) = 0;
  virtual void send(const std::vector<int>& peers, size_t bytes, double weight) = 0;

  // Returns the oldest message from `peer`, which is valid until it is released.
  virtual Message receive(int peer) = 0;
  virtual void release(int peer) = 0;
  // In place of release(): sends that message on without copying it. Only an exclusive message can
  // change its weight.
  virtual void forward(int peer, const std::vector<int>& peers, size_t bytes, double weight) = 0;

  // Ends a pass: what has been sent then needs no further call to arrive.
  virtual void flush() {}

  // Sleeps between collectives, with no timeout, until `peer` has sent a message. Returns false if
  // it has exited instead, or if the wait is cancelled.
  virtual bool idle(int /*peer*/, const Cancelled& /*cancelled*/) { return true; }

  // Fails the group on every rank, for good.
  virtual void abort(const std::string& reason) = 0;
  // Throws if the group has failed.
  virtual void check_group() const {}

  // Returns a transport between the same ranks whose messages are on their GPUs, and which shares
  // this one's collectives and counts. Every rank calls it at the same point of a collective.
  virtual std::unique_ptr<Transport> for_gpu(const Device& device) = 0;

  // The all-reduce of the library that this transport runs on, if it has one.
  virtual OwnSum own_sum(const std::vector<int>& /*members*/) { return {}; }
};

// Every rank's value, in rank order. All ranks call it at the same point of a collective.
template <class T>
std::vector<T> share_with_all(Transport& host, const T& own) {
  std::vector<int> peers;
  for (int peer = 0; peer < host.size(); ++peer) {
    if (peer != host.rank()) peers.push_back(peer);
  }
  std::memcpy(host.reserve(peers, sizeof own), &own, sizeof own);
  host.send(peers, sizeof own, 0);
  std::vector<T> all(host.size(), own);
  for (const int peer : peers) {
    std::memcpy(&all[peer], host.receive(peer).data, sizeof own);
    host.release(peer);
  }
  return all;
}

}  // namespace shoal
