// When an emulated line is busy. A transfer takes the earliest free time from the moment that its
// data is ready, in pieces if need be, so the line is never idle while data waits, in whatever
// order the transfers are booked.
#pragma once

#include <algorithm>
#include <cstddef>

namespace shoal {

// Times are positive seconds. All zeros is an empty calendar, so one can live in a new shared file.
class Calendar {
 public:
  // Returns when the transfer ends. Free time before `past` may be given up to make room.
  double book(double ready, double duration, double past) {
    if (duration <= 0) return ready;
    if (count_ == kCapacity) make_room(past);
    Busy* const end = busy_ + count_;
    Busy* const first = std::partition_point(busy_, end, [&](Busy b) { return b.end < ready; });
    Busy joined = {ready, ready};
    Busy* next = first;
    for (; next != end && next->start < joined.end + duration; ++next) {
      duration -= std::max(0.0, next->start - joined.end);
      joined = {std::min(joined.start, next->start), next->end};
    }
    joined.end += duration;
    replace(first, next, joined);
    return joined.end;
  }

 private:
  static constexpr size_t kCapacity = 255;

  struct Busy {
    double start, end;
  };

  // Closes a gap that has passed, or else the shortest, by putting off the work before it.
  void make_room(double past) {
    if (busy_[1].start <= past) return replace(busy_, busy_ + 2, {0, busy_[1].end});
    const auto gap = [](const Busy& before) { return (&before + 1)->start - before.end; };
    Busy* const before = std::min_element(
        busy_, busy_ + count_ - 1, [&](const Busy& a, const Busy& b) { return gap(a) < gap(b); });
    replace(before, before + 2, {before->start + gap(*before), before[1].end});
  }

  void replace(Busy* first, Busy* last, Busy joined) {
    Busy* const end = busy_ + count_;
    if (first == last) std::copy_backward(first, end, end + 1);
    if (first + 1 < last) std::copy(last, end, first + 1);
    *first = joined;
    count_ += 1 - (last - first);
  }

  size_t count_;
  Busy busy_[kCapacity];  // in order, and apart
};

}  // namespace shoal
