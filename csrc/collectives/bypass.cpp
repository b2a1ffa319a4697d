#include "collectives/bypass.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "collectives/plans.h"
#include "transport/shared_memory.h"

namespace shoal {
namespace {

// What a poll gives: nothing if the wait is over, and otherwise the latest time to poll again.
using Until = std::optional<double>;

constexpr double kYieldSeconds = 1e-3, kNapSeconds = 0.05, kReportSeconds = 60;
// A ledger holds this many bytes of results, or this many like the first if that is more.
constexpr size_t kLeastCapacity = size_t{1} << 30, kLeastResults = 8;
constexpr size_t kMostQuorums = 32, kMostAbsences = 100'000;

std::atomic<bool> switch_is_on = false;

size_t bytes_of(const Collective& call) {
  size_t bytes = 0;
  for (const Buffer& buffer : call.buffers) bytes += buffer.bytes();
  return bytes;
}

uint64_t contents_of(const Collective& call) {
  return hash_step(call.contents, static_cast<int>(call.op) << 8 | static_cast<int>(call.wire));
}

bool is_power_of_ten(uint64_t number) {
  while (number >= 10 && number % 10 == 0) number /= 10;
  return number == 1;
}

}  // namespace

// Its holder does a few microseconds' work, but may be killed or frozen meanwhile.
class Bypass::Lock {
 public:
  explicit Lock(const Bypass& bypass) : locked_(bypass.ledger_->header().locked) {
    for (double waited = 0; locked_.exchange(true, std::memory_order_acquire);) {
      const double before = now();
      if (waited < kYieldSeconds) {
        sched_yield();
      } else {
        usleep(200);
        bypass.transport_.check_group();
        if (waited > bypass.transport_.region().settings().timeout) {
          bypass.fail("a worker has frozen or died in an all-reduce that bypasses stragglers");
        }
      }
      waited += std::min(now() - before, kNapSeconds);
    }
  }
  ~Lock() { locked_.store(false, std::memory_order_release); }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

 private:
  std::atomic<bool>& locked_;
};

Bypass::Bypass(std::shared_ptr<Group> group, const Ledger::Settings& settings, bool switched)
    : group_(std::move(group)),
      transport_(dynamic_cast<SharedMemory&>(group_->base_transport())),
      settings_(settings),
      switched_(switched),
      dropped_(group_->size()) {}

Registry<Bypass>& Bypass::registry() {
  static Registry<Bypass> all;
  return all;
}

void Bypass::set_switch(bool on) { switch_is_on = on; }

bool Bypass::is_on() const { return !switched_ || switch_is_on; }

double Bypass::offer(const Collective& call, const Cancelled& cancelled) {
  group_->validate(call);
  if (catches_up() && (call.buffers.empty() || call.buffers.back().dtype != DType::kFloat64 ||
                       call.buffers.back().count > Ledger::kLongestBallot)) {
    throw Error(concat("stragglers can be bypassed for up to ", Ledger::kLongestBallot,
                       " variables and learning rates: train fewer with each optimizer"));
  }
  const bool is_first = !ledger_;
  if (is_first) open(call, cancelled);
  if (group_->members() != members_) {
    throw Error("the workers have changed since this bypass was first used: create a new one");
  }
  group_->emulated()->dawdle(cancelled);
  if (catches_up()) {
    std::memcpy(ledger_->ballot(rank_), call.buffers.back().input, call.buffers.back().bytes());
  }
  const double arrived = now();
  const Ledger::Bid bid{++calls_ > rounds_, is_first || !is_on(), call.weight,
                        arrived - left_,    contents_of(call),    bytes_of(call)};
  Ledger::Seat& seat = ledger_->seat(rank_);
  Ledger::Header& header = ledger_->header();
  bool is_late;
  double give_up;
  {
    const Lock lock(*this);
    if (call.weight > 0) ledger_->observe(rank_, step_ = bid.step);
    is_late = header.closed > rounds_;
    seat.catching_up = catching_up_ = is_late && catches_up();
    if (!is_late && bid.is_due && !ledger_->is_due()) signal();
    if (!is_late) seat.bid = bid;
    seat.arrived = arrived;
    give_up = arrived + (was_unused_ ? 0 : ledger_->grace(header.typical_step));
  }
  was_unused_ = false;
  if (is_late) return receive(call, cancelled);

  std::optional<Ledger::Round> round;
  std::vector<std::pair<int, uint64_t>> dropped;
  await(cancelled, [&]() -> Until {
    const bool is_open = header.closed == rounds_;
    const Until deadline = is_open ? ledger_->close(now()) : std::nullopt;
    if (is_open && !deadline) signal();
    if (!deadline) {
      round = ledger_->round(rounds_);
      for (size_t rank = 0; is_open && rank < members_.size(); ++rank) {
        if (!round->contributors[rank]) dropped.emplace_back(rank, ledger_->seat(rank).dropped);
      }
      return std::nullopt;
    }
    if (ledger_->is_due()) return deadline;
    if (now() < give_up) return give_up;
    seat.bid.reset();
    return std::nullopt;
  });
  announce(dropped);
  if (round) return contribute(call, *round, cancelled);
  ++unused_calls_;
  was_unused_ = true;
  leave();
  return kNoResult;
}

// A worker that has caught up is somewhere in the middle of the others' step, and would be late for
// that round and every later one. So it waits for this one too, and starts its next step with them.
bool Bypass::has_more(const Cancelled& cancelled) {
  if (!catching_up_) return false;
  const bool is_in_step = has_sat_out_ || !find_departed().empty();
  bool has_waited = false;
  await(cancelled, [&]() -> Until {
    has_more_ = ledger_->header().closed > rounds_;
    const double give_up = ledger_->next_close();
    if (!has_more_ && !is_in_step && now() < give_up) {
      has_waited = true;
      return give_up;
    }
    ledger_->seat(rank_).catching_up = catching_up_ = has_more_ && !has_waited;
    return std::nullopt;
  });
  has_sat_out_ &= catching_up_;
  leave();
  return has_more_;
}

double Bypass::take(const Collective& call, const Cancelled& cancelled) {
  if (std::exchange(has_more_, false)) return receive(call, cancelled);
  for (const Buffer& buffer : call.buffers) {
    if (buffer.output != buffer.input) std::memcpy(buffer.output, buffer.input, buffer.bytes());
  }
  return kNoResult;
}

void Bypass::restart() {
  ledger_.reset();
  quorums_.clear();
  absences_.clear();
  dropped_.assign(group_->size(), 0);
  calls_ = rounds_ = unused_calls_ = epochs_ = 0;
  catching_up_ = has_more_ = has_sat_out_ = was_unused_ = false;
}

uint64_t Bypass::skip() { return rounds_ - std::exchange(calls_, rounds_); }

bool Bypass::sit_out(uint64_t rounds, const Cancelled& cancelled) {
  if (!ledger_) return false;
  const Ledger::Header& header = ledger_->header();
  Ledger::Seat& seat = ledger_->seat(rank_);
  {
    const Lock lock(*this);
    if (!ledger_->is_slow(rank_) || step_ <= rounds * header.typical_step) return false;
    seat.catching_up = true;
  }
  await(cancelled, [&]() -> Until {
    const double give_up = ledger_->next_close();
    if (header.closed < rounds_ + rounds && now() < give_up) return give_up;
    seat.catching_up = has_sat_out_ = header.closed > rounds_;
    return std::nullopt;
  });
  leave();
  return has_sat_out_;
}

bool Bypass::is_needed(const Cancelled& cancelled) {
  if (!ledger_) return false;
  bool needed = false;
  await(cancelled, [&]() -> Until {
    if (std::exchange(ledger_->seat(rank_).epochs, epochs_ + 1) == epochs_) signal();
    needed = ledger_->header().closed > rounds_ || ledger_->is_due();
    for (size_t rank = 0; !needed && rank < members_.size(); ++rank) {
      if (ledger_->seat(rank).epochs <= epochs_) return kNever;
    }
    return std::nullopt;
  });
  epochs_ += !needed;
  leave();
  return needed;
}

void Bypass::stop_epoch() {
  if (ledger_) ledger_->header().stopped_epoch = epochs_ + 1;
}

bool Bypass::is_stopped() const { return ledger_ && ledger_->header().stopped_epoch > epochs_; }

void Bypass::open(const Collective& call, const Cancelled& cancelled) {
  members_ = group_->members();
  rank_ = group_->rank();
  const int size = members_.size();
  dropped_.assign(size, 0);
  std::unique_ptr<SharedFile> file;
  char path[64] = {};
  if (rank_ == 0) {
    const size_t capacity = std::max(kLeastCapacity, kLeastResults * bytes_of(call));
    file = Ledger::create_file(size, settings_, capacity);
    file->path().copy(path, sizeof path - 1);
  }
  Collective sharing{Kind::kAllReduce, ReduceOp::kMax, 0, 1, 0, {}};
  sharing.contents = hash_step(settings_.backlog, catches_up());
  sharing.buffers.push_back({path, path, sizeof path, DType::kUInt8});
  group_->run(sharing, cancelled);
  if (!file) file = std::make_unique<SharedFile>(path);
  // Rank 0 keeps the path alive meanwhile, because the first round waits for everyone.
  ledger_.emplace(std::move(file), size, settings_);
  left_ = now();
}

double Bypass::contribute(const Collective& call, const Ledger::Round& round,
                          const Cancelled& cancelled) {
  Collective reduced = call;
  if (catches_up()) {
    // No contributor can cast its next ballot until all have joined the all-reduce.
    count_votes(reduced.buffers.back(), round);
    reduced.buffers.pop_back();
  }
  const bool whole = round.contributors.count() == members_.size();
  const double total_weight = (whole ? *group_ : group_of(round)).run(reduced, cancelled);
  if (!whole && round.chair == rank_) {
    const Clock::time_point start = Clock::now();
    std::byte* place = ledger_->result(round);
    for (const Buffer& buffer : call.buffers) {
      place = std::copy_n(static_cast<const std::byte*>(buffer.output), buffer.bytes(), place);
    }
    group_->meter()->add({Meter::kCollectives, "keep for stragglers", static_cast<int64_t>(rounds_),
                          start, Traffic{}, round.bytes, false});
    const Lock lock(*this);
    ledger_->round(rounds_).total_weight = total_weight;
    ledger_->round(rounds_).is_published = true;
    ledger_->header().closed_at = now();
    signal();
  }
  note(round);
  leave();
  return total_weight;
}

double Bypass::receive(const Collective& call, const Cancelled& cancelled) {
  Ledger::Round round;
  await(cancelled, [&]() -> Until {
    round = ledger_->round(rounds_);
    return round.is_published ? std::nullopt : Until(kNever);
  });
  if (round.contents != contents_of(call) || round.bytes != bytes_of(call)) {
    fail(concat("ranks ", rank_, " and ", round.chair, " disagree on the shapes, the types or the ",
                "operation of all-reduce ", rounds_ + 1, " of those that bypass stragglers"));
  }
  const Clock::time_point start = Clock::now();
  Emulated& emulated = *group_->emulated();
  emulated.sleep_until(emulated.ask(members_[round.chair], round.bytes, cancelled), cancelled);
  const std::byte* place = ledger_->result(round);
  for (const Buffer& buffer : call.buffers) {
    std::copy_n(place, buffer.bytes(), static_cast<std::byte*>(buffer.output));
    place += buffer.bytes();
  }
  group_->meter()->add({Meter::kStore, "catch up", static_cast<int64_t>(rounds_), start,
                        Traffic{round.bytes, 1, {}}, round.bytes, false});
  note(round);
  {
    const Lock lock(*this);
    ledger_->seat(rank_).taken = rounds_;
    signal();
  }
  leave();
  return round.total_weight;
}

void Bypass::count_votes(const Buffer& ballot, const Ledger::Round& round) const {
  auto* const result = static_cast<double*>(ballot.output);
  std::copy_n(ledger_->ballot(round.chair), ballot.count, result);
  for (size_t rank = 0; rank < members_.size(); ++rank) {
    if (!round.contributors[rank]) continue;
    const double* const theirs = ledger_->ballot(rank);
    for (size_t i = 1; i <= result[0] && i < ballot.count; ++i) {
      result[i] = std::max(result[i], theirs[i]);
    }
  }
}

Group& Bypass::group_of(const Ledger::Round& round) {
  std::vector<int> members;
  for (size_t rank = 0; rank < members_.size(); ++rank) {
    if (round.contributors[rank]) members.push_back(members_[rank]);
  }
  if (quorums_.size() == kMostQuorums && quorums_.count(members) == 0) quorums_.clear();
  std::unique_ptr<Group>& quorum = quorums_[members];
  if (!quorum) {
    quorum = std::make_unique<Group>(group_->id(), *group_, members);
    Topology direct{};
    direct.routes[0].all_reduce = direct_all_reduce_plan(quorum->rank(), quorum->size());
    quorum->set_topology(std::move(direct));
  }
  return *quorum;
}

void Bypass::note(const Ledger::Round& round) {
  Absence absence{rounds_++, {}};
  for (size_t rank = 0; rank < members_.size(); ++rank) {
    if (round.contributors[rank]) continue;
    absence.ranks.push_back(rank);
    ++dropped_[rank];
  }
  if (absence.ranks.empty()) return;
  if (absences_.size() == kMostAbsences) absences_.pop_front();
  absences_.push_back(std::move(absence));
}

// For the worker that has closed a round. A worker that has exited will never catch up.
void Bypass::announce(const std::vector<std::pair<int, uint64_t>>& dropped) const {
  for (const auto& [rank, count] : dropped) {
    if (transport_.region().has_exited(members_[rank])) {
      fail(concat("rank ", rank, " exited before all-reduce ", rounds_ + 1,
                  " of those that bypass stragglers"),
           members_[rank]);
    }
    if (!is_power_of_ten(count)) continue;
    std::fputs(concat("shoal: rank ", rank, " is late, and is left out of ",
                      catches_up() ? "update " : "all-reduce ", rounds_ + 1, " (", count,
                      " dropped so far)\n")
                   .c_str(),
               stderr);
  }
}

void Bypass::leave() {
  left_ = now();
  if (catches_up()) return;
  const Lock lock(*this);
  ledger_->seat(rank_).left = left_;
}

// `poll` runs under the lock, and again whenever the ledger has changed.
template <class Poll>
void Bypass::await(const Cancelled& cancelled, const Poll& poll) {
  const std::atomic<uint64_t>& changes = ledger_->header().changes;
  Region& region = transport_.region();
  const double start = now();
  for (double waited = 0, checked = 0, next_report = kReportSeconds;;) {
    // Looked for first, because what a worker did before it departed still counts.
    const bool checks = waited - checked >= kNapSeconds;
    const std::vector<int> departed = checks ? find_departed() : std::vector<int>{};
    std::optional<Lock> lock(std::in_place, *this);
    const Until until = poll();
    if (!until) break;
    const uint64_t seen = changes;
    const auto awaited = checks && *until == kNever ? find_awaited() : std::vector<int>{};
    lock.reset();
    if (checks) {
      checked = waited;
      transport_.check_group();
      if (cancelled && cancelled()) fail(concat("rank ", rank_, " was interrupted"));
      const bool reports = waited >= next_report;
      if (reports) next_report *= 2;
      check(awaited, departed, waited, reports);
    }
    const double before = now(), end = std::min(*until, before + kNapSeconds);
    while (changes == seen && now() < std::min(end, start + kYieldSeconds)) sched_yield();
    if (changes == seen) {
      region.prepare_to_sleep(members_[rank_]);
      if (changes == seen) region.sleep(members_[rank_], std::max(end - now(), 0.0));
      region.stay_awake(members_[rank_]);
    }
    // Capped, so that the time a whole job spends suspended does not count as a peer's silence.
    waited += std::min(now() - before, 2 * kNapSeconds);
  }
  transport_.count_waiting(std::chrono::duration_cast<Nanoseconds>(Seconds(now() - start)));
  group_->emulated()->sleep_until(0, cancelled);  // a slow worker's computing starts here
}

// The workers that have exited, or are in an ordinary collective that this one has yet to reach.
std::vector<int> Bypass::find_departed() const {
  const Region& region = transport_.region();
  const uint64_t sequence = group_->collectives_so_far();
  const uint32_t key = group_key(members_, transport_.size());
  std::vector<int> departed;
  for (size_t rank = 0; rank < members_.size(); ++rank) {
    const auto theirs = region.announced(members_[rank]);
    if (region.has_exited(members_[rank]) ||
        (theirs && theirs->group == key && theirs->sequence > sequence)) {
      departed.push_back(rank);
    }
  }
  return departed;
}

// The workers that a wait with no deadline depends on.
std::vector<int> Bypass::find_awaited() const {
  if (ledger_->header().closed > rounds_) return {ledger_->round(rounds_).chair};
  const bool bids = ledger_->seat(rank_).bid.has_value();
  std::vector<int> awaited;
  for (size_t rank = 0; rank < members_.size(); ++rank) {
    const Ledger::Seat& other = ledger_->seat(rank);
    if (bids ? !other.bid : other.epochs <= epochs_) awaited.push_back(rank);
  }
  return awaited;
}

void Bypass::check(const std::vector<int>& awaited, const std::vector<int>& departed, double waited,
                   bool reports) const {
  std::string names;
  for (const int rank : awaited) {
    names += concat(names.empty() ? "rank " : ", rank ", rank);
    if (std::find(departed.begin(), departed.end(), rank) == departed.end()) continue;
    const bool exited = transport_.region().has_exited(members_[rank]);
    fail(concat("rank ", rank, exited ? " exited" : " went on to another collective",
                " while rank ", rank_, " was waiting for it in all-reduce ", rounds_ + 1,
                " of those that bypass stragglers. Every rank must make the same calls."),
         exited ? members_[rank] : -1);
  }
  const std::string stall =
      concat("rank ", rank_, " has waited ", static_cast<int>(waited), " s for ", names,
             " in all-reduce ", rounds_ + 1, " of those that bypass stragglers");
  if (!awaited.empty() && waited >= transport_.region().settings().timeout) {
    fail(stall + ". If that is normal, raise the launcher's timeout.");
  }
  if (!awaited.empty() && reports) std::fprintf(stderr, "shoal: %s\n", stall.c_str());
}

void Bypass::signal() {
  ++ledger_->header().changes;
  for (const int member : members_) transport_.region().wake(member);
}

void Bypass::fail(const std::string& reason, int exited_rank) const {
  transport_.region().fail({reason, exited_rank});
  transport_.check_group();  // an earlier failure is the real cause
  throw Error(reason);
}

}  // namespace shoal
