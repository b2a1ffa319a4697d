// Reads what a rank on another host has published, whatever that rank's own thread is doing.
#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <mutex>

#include "kernels/queue.h"
#include "transport/mpi_library.h"

namespace shoal {

class Courier {
 public:
  // The bytes to answer `reader` with. They stay as they are until the last copy is dropped,
  // which is before that reader is answered again.
  using Shelf = std::function<Memory(int reader)>;

  Courier(MpiLibrary& library, int rank);

  // The shelf stays until the job ends, since a reader may come at any time.
  void offer(uint32_t id, size_t bytes, Shelf shelf);
  bool has_offers() const { return has_offers_; }

  // Fills `place` from the peer's shelf. `pause` is called between polls, and may throw, after
  // which MPI may still write there.
  void fetch(int peer, uint32_t id, const Memory& place, size_t bytes,
             const std::function<void()>& pause);

  // For the serving thread. serve() returns true while it has answers under way.
  bool serve();
  uint64_t pieces_served() const { return pieces_served_; }
  void close();

 private:
  struct Order {
    int reader;
    uint32_t id;
  };

  struct Offer {
    size_t bytes;
    Shelf shelf;
  };

  struct Answer {
    Order order;
    Memory data = {};
    size_t bytes = 0, posted = 0;
    std::deque<MpiLibrary::Request> pieces = {};
  };

  void listen();
  bool finishes(Answer& answer);

  MpiLibrary& library_;
  const int rank_;
  std::mutex mutex_;  // for the offers
  std::map<uint32_t, Offer> offers_;
  std::atomic<bool> has_offers_ = false;

  std::mutex fetching_;  // answers carry no name, so a rank has one order out at a time
  Order ordered_{};
  Memory filling_;

  Order incoming_{};
  MpiLibrary::Request listening_;
  std::list<Answer> answers_;
  uint64_t pieces_served_ = 0;
};

}  // namespace shoal
