// The record that the workers of one host share, of a series of all-reduces that leave out late
// workers. Each all-reduce is a round. Whichever worker finds the open round due closes it, under a
// lock, so its contributors are decided once. A round's result stays here until those who were left
// out have taken it. Nothing here waits, and times are seconds of the steady clock.
#pragma once

#include <atomic>
#include <bitset>
#include <memory>
#include <optional>
#include <vector>

#include "transport/region.h"

namespace shoal {

class Ledger {
 public:
  static constexpr size_t kLongestBallot = 1 << 16;
  using Ranks = std::bitset<Region::kMaxSize>;

  struct Settings {
    double patience;  // how long to wait for a worker, in typical steps
    double min_wait;  // and at least, in seconds, for one that is not known to be slow
    size_t backlog;   // the rounds that a worker may be behind
    // A late call takes every result that its worker has missed, and not only its own.
    bool catches_up;
  };

  // A worker's call for the open round.
  struct Bid {
    bool is_due;         // the call is not one that catching up has left over
    bool waits_for_all;  // however late they are
    double weight;
    double step;        // since this worker's last call ended
    uint64_t contents;  // see Signature
    size_t bytes;
  };

  struct Round {
    Ranks contributors;
    int chair;  // the contributor whose settings count
    uint64_t contents;
    size_t offset, bytes;  // of the result; 0 bytes if nobody was left out
    double total_weight;
    bool is_published;
  };

  struct alignas(kCacheLine) Seat {
    uint64_t taken;  // rounds whose result this worker has
    std::optional<Bid> bid;
    double arrived, left;
    int strikes;
    bool catching_up;
    uint64_t epochs;  // that it has no more data for
    uint64_t dropped;
  };

  struct alignas(kCacheLine) Header {
    std::atomic<bool> locked;
    std::atomic<uint64_t> changes;
    std::atomic<uint64_t> stopped_epoch;  // counted from 1
    uint64_t closed;                      // rounds
    double closed_at;
    double typical_step;  // the median of the last round's contributors
  };

  // `capacity` is the bytes of results that it holds.
  static std::unique_ptr<SharedFile> create_file(int size, const Settings& settings,
                                                 size_t capacity);

  Ledger(std::unique_ptr<SharedFile> file, int size, const Settings& settings);

  // Apart from the atomics, these and all that follows need the lock.
  Header& header() const { return *file_->at<Header>(0); }
  Seat& seat(int rank) const { return file_->at<Seat>(sizeof(Header))[rank]; }
  Round& round(uint64_t number) const;

  // The first is written by its rank before it bids, and the second by a round's chair before it
  // publishes. Neither needs the lock.
  double* ballot(int rank) const;
  std::byte* result(const Round& round) const;

  // Notes how long a worker's step took, whether or not it is in time.
  void observe(int rank, double step);
  bool is_slow(int rank) const;
  bool is_due() const;  // some worker needs the open round
  // Closes the open round if it can be, and otherwise returns when to try again.
  std::optional<double> close(double now);
  // How long a round waits for a worker that is not known to be slow.
  double grace(double step) const;
  // By when the open round will have closed, unless the workers have paused.
  double next_close() const;

 private:
  struct Layout;

  double wait_for(int rank, double step, double now) const;
  std::optional<size_t> find_room(size_t bytes) const;
  void record(const std::vector<int>& present, size_t offset, double step, double now);

  const std::unique_ptr<SharedFile> file_;
  const int size_;
  const Settings settings_;
};

}  // namespace shoal
