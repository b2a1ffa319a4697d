#include "collectives/ledger.h"

#include <algorithm>

#include "transport/clock.h"

namespace shoal {
namespace {

// Steps that differ by less than this differ by chance.
constexpr double kNoiseSeconds = 1e-3;
// A worker is known to be slow once a slow step has made it late. So it is after this many steps in
// a row that were too short for that, but each this many times the typical one.
constexpr int kStrikes = 8;
constexpr double kStrikingRatio = 3;

// The least value that half of them, rounded up, do not exceed.
double middle(std::vector<double> values, size_t among) {
  const auto found = values.begin() + (among - 1) / 2;
  std::nth_element(values.begin(), found, values.end());
  return *found;
}

}  // namespace

struct Ledger::Layout {
  Layout(int size, const Settings& settings)
      : rounds(sizeof(Header) + size * sizeof(Seat)),
        ballots(round_up(rounds + (settings.backlog + 1) * sizeof(Round), kCacheLine)),
        results(ballots + size * kLongestBallot * sizeof(double)) {}

  const size_t rounds, ballots, results;
};

// A new file is all zeros, which is the starting value of every field.
std::unique_ptr<SharedFile> Ledger::create_file(int size, const Settings& settings,
                                                size_t capacity) {
  return std::make_unique<SharedFile>(Layout(size, settings).results + capacity);
}

Ledger::Ledger(std::unique_ptr<SharedFile> file, int size, const Settings& settings)
    : file_(std::move(file)), size_(size), settings_(settings) {}

Ledger::Round& Ledger::round(uint64_t number) const {
  return file_->at<Round>(Layout(size_, settings_).rounds)[number % (settings_.backlog + 1)];
}

double* Ledger::ballot(int rank) const {
  return file_->at<double>(Layout(size_, settings_).ballots) + rank * kLongestBallot;
}

std::byte* Ledger::result(const Round& round) const {
  return file_->at<std::byte>(Layout(size_, settings_).results + round.offset);
}

void Ledger::observe(int rank, double step) {
  Seat& own = seat(rank);
  const bool late = own.taken < header().closed;
  const double ratio = late ? 1 + settings_.patience : kStrikingRatio;
  const bool slow = step > ratio * header().typical_step + kNoiseSeconds;
  own.strikes = !slow ? 0 : late ? kStrikes : std::min(own.strikes + 1, kStrikes);
}

bool Ledger::is_slow(int rank) const { return seat(rank).strikes == kStrikes; }

bool Ledger::is_due() const {
  for (int rank = 0; rank < size_; ++rank) {
    if (seat(rank).bid && seat(rank).bid->is_due) return true;
  }
  return false;
}

// Lateness counts from the moment when half of the workers are there and one of them needs the
// round. So no worker is late for being slower than the fastest.
std::optional<double> Ledger::close(double now) {
  std::vector<int> present;
  std::vector<double> arrivals, steps;
  double first_due = kNever, weight = 0;
  bool waits_for_all = false;
  for (int rank = 0; rank < size_; ++rank) {
    const Seat& other = seat(rank);
    if (!other.bid) continue;
    present.push_back(rank);
    arrivals.push_back(other.arrived);
    steps.push_back(other.bid->step);
    if (other.bid->is_due) first_due = std::min(first_due, other.arrived);
    weight += other.bid->weight;
    waits_for_all |= other.bid->waits_for_all;
  }
  const int count = present.size();
  if (first_due == kNever || 2 * count < size_) return kNever;
  const double step = middle(steps, count);
  std::optional<size_t> offset = 0;
  if (count < size_) {
    if (waits_for_all || weight == 0) return kNever;
    double wait = 0;
    for (int rank = 0; rank < size_; ++rank) {
      if (!seat(rank).bid) wait = std::max(wait, wait_for(rank, step, now));
    }
    const double deadline = std::max(middle(arrivals, size_), first_due) + wait;
    if (now < deadline) return deadline;
    offset = find_room(seat(present[0]).bid->bytes);
    if (!offset) return kNever;
  }
  record(present, *offset, step, now);
  return std::nullopt;
}

double Ledger::grace(double step) const {
  return std::max(settings_.patience * step, settings_.min_wait);
}

double Ledger::next_close() const {
  return header().closed_at + header().typical_step + grace(header().typical_step);
}

double Ledger::wait_for(int rank, double step, double now) const {
  const Seat& absent = seat(rank);
  const double brief = std::max(settings_.patience * step / 2, kNoiseSeconds);
  if (absent.catching_up) return 0;
  if (absent.taken == header().closed) return is_slow(rank) ? brief : grace(step);
  // A worker that takes one result for each call gains on the others only if they wait a little.
  const bool has_recovered = !is_slow(rank) && now - absent.left < step + 2 * brief;
  return !settings_.catches_up && has_recovered ? brief : 0;
}

// The lowest place that fits, so that few pages are ever touched.
std::optional<size_t> Ledger::find_room(size_t bytes) const {
  uint64_t oldest = header().closed;
  for (int rank = 0; rank < size_; ++rank) oldest = std::min(oldest, seat(rank).taken);
  if (header().closed - oldest >= settings_.backlog) return std::nullopt;
  std::vector<std::pair<size_t, size_t>> used;
  for (uint64_t number = oldest; number < header().closed; ++number) {
    used.emplace_back(round(number).offset, round(number).bytes);
  }
  std::sort(used.begin(), used.end());
  size_t offset = 0;
  for (const auto& [start, length] : used) {
    if (offset + bytes <= start) break;
    offset = std::max(offset, start + length);
  }
  if (Layout(size_, settings_).results + offset + bytes > file_->bytes()) return std::nullopt;
  return offset;
}

void Ledger::record(const std::vector<int>& present, size_t offset, double step, double now) {
  const auto standing = [&](int rank) {
    return std::pair(seat(rank).bid->is_due, seat(rank).bid->weight > 0);
  };
  const int chair = *std::max_element(present.begin(), present.end(),
                                      [&](int a, int b) { return standing(a) < standing(b); });
  const Bid bid = *seat(chair).bid;
  const bool whole = static_cast<int>(present.size()) == size_;
  Round& closing = round(header().closed++);
  closing = {{}, chair, bid.contents, offset, whole ? 0 : bid.bytes, 0, false};
  for (const int rank : present) {
    closing.contributors.set(rank);
    seat(rank).bid.reset();
    seat(rank).taken = header().closed;
  }
  for (int rank = 0; rank < size_; ++rank) seat(rank).dropped += !closing.contributors[rank];
  header().closed_at = now;
  header().typical_step = step;
}

}  // namespace shoal
