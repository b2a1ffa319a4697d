// Ordered messages between this rank and ranks on other hosts. No call waits.
#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include "kernels/queue.h"
#include "transport/mpi_library.h"
#include "transport/signature.h"

namespace shoal {

// One thread sends and receives. Another may call advance() at the same time.
class Channels {
 public:
  static constexpr size_t kBufferBytes = (512 + 4) << 10;

  // A send that MPI has not finished with.
  struct Sending {
    int peer;
    uint64_t number;  // among the messages to that peer, from 1
    Signature signature;
    uint64_t serial;  // among all sends, from 1
  };

  Channels(MpiLibrary& library, int size) : library_(library), peers_(size) {}

  // The buffer that was used last, which is the likeliest to be in the cache.
  Memory take();
  void give_back(Memory buffer);

  void send(Memory buffer, size_t bytes, const std::vector<int>& peers, const Signature& signature);
  // Forgets the sends that have finished, oldest first. True if any remain.
  bool advance();
  // The oldest send, if more than these are under way in all or to one of `peers`.
  std::optional<Sending> excess(size_t most_bytes, size_t most_messages,
                                const std::vector<int>& peers);
  bool has_finished(const Sending& sending);

  // The oldest message from `peer`, or null if it has not arrived.
  std::byte* peek(int peer);
  Memory pop(int peer);

  void close();

 private:
  struct Outgoing {
    Sending sending;
    MpiLibrary::Request request;
    Memory buffer;  // shared by the sends of one message
    size_t bytes;   // counted with the last of them
  };

  struct Incoming {
    MpiLibrary::Request request;
    Memory buffer;
  };

  struct Peer {
    uint64_t sent = 0, finished = 0;
    std::deque<Incoming> incoming;
  };

  MpiLibrary& library_;
  std::mutex mutex_;  // for all but the incoming messages
  std::vector<Peer> peers_;
  std::vector<Memory> spare_;
  std::deque<Outgoing> outgoing_;
  size_t outgoing_bytes_ = 0;
  uint64_t serial_ = 0;
};

}  // namespace shoal
