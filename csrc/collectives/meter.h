// What a group's communication has cost, and the timeline that shows each piece of it.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <iomanip>
#include <mutex>
#include <utility>

#include "transport/transport.h"

namespace shoal {

class Meter {
 public:
  // The timeline's rows for one rank. core/shoal/comm/timeline.py names them.
  enum Track { kCollectives = 1, kStore = 2 };

  struct Event {
    Track track;
    std::string_view name;
    int64_t number;  // a collective's place in the sequence, or a published version
    Clock::time_point start;
    Traffic traffic;
    size_t data_bytes;  // of the caller's list
    bool failed;
  };

  explicit Meter(int rank) : rank_(rank) {}

  // Call it as the event ends.
  void add(const Event& event) {
    const Nanoseconds duration = Clock::now() - event.start;
    transferring_.fetch_add((duration - event.traffic.waiting).count(), std::memory_order_relaxed);
    if (event.track == kStore) {
      fetched_bytes_ += event.traffic.bytes;
      fetches_ += event.traffic.messages;
    }
    if (timeline_.load(std::memory_order_relaxed) >= 0) record(event, duration);
  }

  Nanoseconds transferring() const { return Nanoseconds(transferring_); }
  Traffic fetched() const { return {fetched_bytes_, fetches_, {}}; }

  // `file` is a descriptor that appends, or -1 to stop. Returns the errno of the first write to the
  // previous file that failed, or 0.
  int set_timeline(int file) {
    const std::lock_guard lock(mutex_);
    timeline_ = file;
    return std::exchange(error_, 0);
  }

 private:
  // One write for each event: ranks can then share the file, and one that is killed loses nothing.
  void record(const Event& event, Nanoseconds duration) {
    const auto microseconds = [](Nanoseconds time) { return time.count() / 1e3; };
    const std::string line = concat(
        std::fixed, std::setprecision(3), R"({"ph":"X","name":")", event.name, R"(","pid":)", rank_,
        R"(,"tid":)", int{event.track}, R"(,"ts":)", microseconds(event.start.time_since_epoch()),
        R"(,"dur":)", microseconds(duration), R"(,"args":{")",
        event.track == kStore ? "version" : "number", R"(":)", event.number, R"(,"bytes":)",
        event.data_bytes, R"(,"bytes_sent":)", event.traffic.bytes, R"(,"messages_sent":)",
        event.traffic.messages, R"(,"waiting_us":)", microseconds(event.traffic.waiting),
        event.failed ? R"(,"failed":true)" : "", "}},\n");
    const std::lock_guard lock(mutex_);
    if (timeline_ < 0 || error_ != 0) return;
    const ssize_t written = write(timeline_, line.data(), line.size());
    if (written != static_cast<ssize_t>(line.size())) error_ = written < 0 ? errno : ENOSPC;
  }

  const int rank_;
  std::atomic<int64_t> transferring_ = 0;
  std::atomic<uint64_t> fetched_bytes_ = 0, fetches_ = 0;
  std::mutex mutex_;
  std::atomic<int> timeline_ = -1;
  int error_ = 0;
};

}  // namespace shoal
