// What the workers of one host share: their mailboxes, their status, and the first failure.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "transport/deadlock.h"
#include "transport/shared_file.h"

namespace shoal {

class Region {
 public:
  static constexpr int kMaxSize = 1024;
  static constexpr size_t kOutboxBytes = 2 << 20;
  static constexpr size_t kLaneDepth = 128;
  static constexpr size_t kReasonBytes = 1024;

  struct Settings {
    int size;
    int cores;                           // that the workers share
    double timeout;                      // seconds that a rank waits for another
    size_t outbox_bytes = kOutboxBytes;  // a power of two
  };

  struct Failure {
    std::string reason;
    int exited_rank;  // whose exit caused it, or -1
  };

  // All that other ranks can see of one.
  struct Status {
    std::optional<Signature> announced;
    Wait wait;
    bool exited;
  };

  // The messages from one rank to another.
  struct Lane {
    // Message k, counted from 1, is at k % kLaneDepth: k in the upper half, and the cache lines
    // between it and the first outbox in the lower.
    alignas(kCacheLine) std::atomic<uint64_t> entries[kLaneDepth];
    alignas(kCacheLine) std::atomic<uint64_t> released;
    std::atomic<uint64_t> sent;  // counted only between hosts, where the entries are not used
  };

  explicit Region(const Settings& settings);
  explicit Region(const std::string& path);

  std::string path() const { return file_.path(); }
  const Settings& settings() const;
  Lane& lane(int from, int to) const { return lanes_[from * size_ + to]; }
  std::byte* outboxes() const { return outboxes_; }  // one after another, in rank order

  void join(int rank);
  int pid(int rank) const;  // of the process that joined, or 0
  void mark_exited(int rank);
  bool has_exited(int rank) const;

  // The collective that a rank is in, or was last in. Empty while the rank is changing it.
  void announce(int rank, const Signature& signature);
  std::optional<Signature> announced(int rank) const;

  // A rank's latest long wait.
  void set_wait(int rank, const Wait& wait);
  Wait wait_of(int rank) const;

  // For the ranks of other hosts, whose status is copied from their own region.
  Status status(int rank) const;
  void set_status(int rank, const Status& status);

  // The first failure stands.
  void fail(const Failure& failure);
  std::optional<Failure> failure() const;
  // A failure that also ends the workers' processes, where no launcher can be relied on for that.
  void doom(const std::string& reason);
  bool is_doomed() const;

  // A sleeper calls prepare_to_sleep(), looks at its condition once more, and then calls sleep() or
  // stay_awake(). A waker changes the condition and then calls wake(). With sequentially consistent
  // accesses on both sides, no wake-up is lost.
  void prepare_to_sleep(int rank);
  void stay_awake(int rank);
  void sleep(int rank, double seconds);
  void wake(int rank);

 private:
  struct Header;
  struct Member;
  struct Layout;

  void find_parts();

  SharedFile file_;
  int size_ = 0;
  Header* header_ = nullptr;
  Member* members_ = nullptr;
  Lane* lanes_ = nullptr;
  std::byte* outboxes_ = nullptr;
};

}  // namespace shoal
