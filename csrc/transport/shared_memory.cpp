#include "transport/shared_memory.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "transport/cuda_ipc.h"

namespace shoal {
namespace {

// A waiter spins, then offers its core to others, then sleeps. Waking a sleeper costs tens of
// microseconds, so the second phase covers the usual skew between the workers of a training step.
constexpr std::chrono::microseconds kSpin{20};
constexpr std::chrono::microseconds kYield{1000};
constexpr double kReportSeconds = 60;

// Long enough to hide the cost of a message, and short enough to stay in a core's own cache.
constexpr size_t kSegmentBytes = 256 << 10;

constexpr int kNobody = -1;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

// Only the owner writes, so this needs no locked instruction.
void add(std::atomic<uint64_t>& counter, uint64_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

}  // namespace

// The cache line before each message's data.
struct alignas(kCacheLine) SharedMemory::Envelope {
  Signature signature;
  double weight;
  std::atomic<uint32_t> readers;  // that have not yet released it
  bool exclusive;
};

SharedMemory::SharedMemory(std::shared_ptr<Region> region, int rank)
    : region_(std::move(region)),
      rank_(rank),
      ring_bytes_(region_->settings().outbox_bytes),
      crowded_(size() > region_->settings().cores),
      peers_(size()) {
  region_->join(rank);
}

Limits SharedMemory::limits() const {
  return {ring_bytes_, sizeof(Envelope) + kCacheLine, Region::kLaneDepth, kSegmentBytes};
}

Traffic SharedMemory::sent() const {
  return {bytes_sent_, messages_sent_, Nanoseconds(nanoseconds_waited_)};
}

void SharedMemory::begin(const Signature& signature, const Cancelled& cancelled) {
  check_group();
  signature_ = signature;
  cancelled_ = &cancelled;
  region_->announce(rank_, signature);
}

std::byte* SharedMemory::reserve(const std::vector<int>&, size_t bytes) {
  const size_t length = sizeof(Envelope) + round_up(bytes, kCacheLine);
  const size_t room = ring_bytes_ - (next_position_ & (ring_bytes_ - 1));
  const uint64_t position = next_position_ + (length > room ? room : 0);
  next_position_ = position + length;
  while (!in_use_.empty() && in_use_.front() + ring_bytes_ < next_position_) {
    const Envelope& oldest = envelope(offset_of(in_use_.front()));
    await(kNobody, sequence_here(oldest.signature), [&] { return oldest.readers == 0; });
    in_use_.pop_front();
  }
  in_use_.push_back(position);
  __builtin_prefetch(&envelope(offset_of(in_use_.front())));
  return reinterpret_cast<std::byte*>(&envelope(offset_of(position)) + 1);
}

void SharedMemory::send(const std::vector<int>& peers, size_t bytes, double weight) {
  const uint32_t offset = offset_of(in_use_.back());
  const auto readers = static_cast<uint32_t>(peers.size());
  new (&envelope(offset)) Envelope{signature_, weight, readers, readers == 1};
  post(offset, peers, bytes);
}

Message SharedMemory::receive(int peer) {
  const uint64_t number = peers_[peer].received + 1;
  const auto& slot = region_->lane(peer, rank_).entries[number % Region::kLaneDepth];
  uint64_t entry;
  await(peer, signature_.sequence,
        [&] { return (entry = slot) >> 32 == static_cast<uint32_t>(number); });
  Envelope& message = envelope(peers_[peer].current = static_cast<uint32_t>(entry));
  check_signature(peer, message.signature);
  return {reinterpret_cast<std::byte*>(&message + 1), message.weight, message.exclusive};
}

void SharedMemory::release(int peer) {
  const uint32_t offset = peers_[peer].current;
  const bool last = --envelope(offset).readers == 0;
  advance(peer);
  if (last) region_->wake(offset / static_cast<uint32_t>(ring_bytes_ / kCacheLine));
}

void SharedMemory::forward(int peer, const std::vector<int>& peers, size_t bytes, double weight) {
  Envelope& message = envelope(peers_[peer].current);
  if (message.exclusive) {
    message.weight = weight;
    message.exclusive = peers.size() == 1;
  }
  if (peers.size() > 1) message.readers += peers.size() - 1;
  post(peers_[peer].current, peers, bytes);
  advance(peer);
}

bool SharedMemory::idle(int peer, const Cancelled& cancelled) {
  for (;;) {
    check_group();
    if (cancelled && cancelled()) return false;
    region_->prepare_to_sleep(rank_);
    const bool exited = region_->has_exited(peer), called = has_message(peer);
    if (called || exited) {
      region_->stay_awake(rank_);
      return called;
    }
    region_->sleep(rank_, Seconds(idle_pause(peer)).count());
  }
}

bool SharedMemory::has_message(int peer) {
  const uint64_t number = peers_[peer].received + 1;
  const uint64_t entry = region_->lane(peer, rank_).entries[number % Region::kLaneDepth];
  return entry >> 32 == static_cast<uint32_t>(number);
}

void SharedMemory::abort(const std::string& reason) { region_->fail({reason, kNobody}); }

std::unique_ptr<Transport> SharedMemory::for_gpu(const Device& device) {
  return std::make_unique<CudaIpc>(*this, device);
}

SharedMemory::Envelope& SharedMemory::envelope(uint32_t offset) const {
  return *reinterpret_cast<Envelope*>(region_->outboxes() + offset * kCacheLine);
}

uint32_t SharedMemory::offset_of(uint64_t position) const {
  return (rank_ * ring_bytes_ + (position & (ring_bytes_ - 1))) / kCacheLine;
}

void SharedMemory::post(uint32_t offset, const std::vector<int>& peers, size_t bytes) {
  for (int peer : peers) {
    Region::Lane& lane = region_->lane(rank_, peer);
    const uint64_t number = ++peers_[peer].sent;
    uint64_t& released = peers_[peer].known_released;
    if (released + Region::kLaneDepth < number) {
      await(peer, signature_.sequence,
            [&] { return (released = lane.released) + Region::kLaneDepth >= number; });
    }
    lane.entries[number % Region::kLaneDepth] = number << 32 | offset;
    region_->wake(peer);
  }
  count_sent(peers, bytes);
}

void SharedMemory::count_sent(const std::vector<int>& peers, size_t bytes) {
  for (int peer : peers) add(peers_[peer].bytes_sent, bytes);
  add(bytes_sent_, bytes * peers.size());
  add(messages_sent_, peers.size());
}

void SharedMemory::advance(int peer) {
  region_->lane(peer, rank_).released = ++peers_[peer].received;
  region_->wake(peer);
}

void SharedMemory::check_signature(int peer, const Signature& theirs) {
  if (theirs != signature_) fail(describe_mismatch(rank_, signature_, peer, theirs));
}

// A collective of another group has no place in this one's sequence.
uint64_t SharedMemory::sequence_here(const Signature& signature) const {
  return signature.group == signature_.group ? signature.sequence : UINT64_MAX;
}

void SharedMemory::await_peer(int peer, const Signature& during,
                              const std::function<bool()>& ready) {
  await(peer, sequence_here(during), ready);
}

void SharedMemory::await_surely(const std::function<bool()>& ready) {
  await(kNobody, UINT64_MAX, ready);
}

// `peer` is the rank that can make `ready` true, if that is known, and it does so by the end of
// collective `sequence`.
template <class Ready>
void SharedMemory::await(int peer, uint64_t sequence, const Ready& ready) {
  if (ready()) return;
  const Clock::time_point start = Clock::now();
  const auto count = [&](Clock::time_point end) {
    add(nanoseconds_waited_, Nanoseconds(end - start).count());
  };
  for (Clock::time_point now = start; !crowded_ && now - start < kSpin; now = Clock::now()) {
    for (int i = 0; i < 16; ++i) {
      if (ready()) return count(now);  // reading the clock again would delay the answer
      relax();
    }
  }
  try {
    await_slowly(peer, sequence, ready, start);
  } catch (...) {
    count(Clock::now());
    throw;
  }
  count(Clock::now());
}

template <class Ready>
void SharedMemory::await_slowly(int peer, uint64_t sequence, const Ready& ready,
                                Clock::time_point start) {
  while (Clock::now() - start < kYield) {
    sched_yield();
    if (ready()) return;
    progress();
  }
  Wait wait = {++long_waits_, static_cast<uint16_t>(peer), 0};
  for (double waited = 0, next_report = kReportSeconds;;) {
    // Read first, because what the peer did before it exited still counts.
    const bool exited = peer != kNobody && region_->has_exited(peer);
    const bool left = has_left(peer, sequence);
    if (peer != kNobody) wait.peers_number = region_->wait_of(peer).number;
    if (ready()) return;
    check_group();
    check_members();
    if (exited) fail_exited(peer);
    if (left) {
      fail(concat("ranks disagree on collective ", sequence, ": rank ", rank_, " is in ",
                  describe(signature_), ", but ",
                  peer == kNobody ? "the others" : concat("rank ", peer),
                  " went on without it. Every rank must call the same collectives in the same "
                  "order, and mix at the same step."));
    }
    check_cycle(wait);
    if (*cancelled_ && (*cancelled_)()) {
      fail(concat("rank ", rank_, " was interrupted in ", describe(signature_)));
    }
    if (waited >= region_->settings().timeout) {
      fail(describe_stall(peer, waited) + ". If that is normal, raise the launcher's timeout.");
    }
    if (waited >= next_report) {
      std::fprintf(stderr, "shoal: %s\n", describe_stall(peer, waited).c_str());
      next_report *= 2;
    }
    const Clock::time_point before = Clock::now();
    doze(ready, start);
    if (ready()) return;
    // Capped, so that the time a whole job spends suspended does not count as a peer's silence.
    waited += std::min(Seconds(Clock::now() - before).count(), Seconds(2 * kNap).count());
  }
}

void SharedMemory::doze(const std::function<bool()>& ready, Clock::time_point) {
  region_->prepare_to_sleep(rank_);
  if (ready()) return region_->stay_awake(rank_);
  region_->sleep(rank_, Seconds(kNap).count());
}

// Where only neighbours talk, a rank that disagrees can finish without hearing from this one.
bool SharedMemory::has_left(int peer, uint64_t sequence) const {
  for (int other = 0; other < size(); ++other) {
    if (other == rank_ || (peer != kNobody && other != peer)) continue;
    const auto theirs = announced_here(other);
    if (!theirs || theirs->sequence <= sequence) return false;
  }
  return true;
}

// Only the collectives of the same members are numbered alike.
std::optional<Signature> SharedMemory::announced_here(int peer) const {
  const auto theirs = region_->announced(peer);
  return theirs && theirs->group == signature_.group ? theirs : std::nullopt;
}

void SharedMemory::check_cycle(const Wait& wait) {
  region_->set_wait(rank_, wait);
  const auto found = find_deadlock(
      rank_, size(), [&](int rank) { return region_->wait_of(rank); },
      [&](int rank) { return region_->announced(rank); });
  if (found) fail(*found);
}

void SharedMemory::check_group() const {
  if (const auto failure = region_->failure()) throw Error(failure->reason);
}

// Ranks in different collectives can all be waiting to receive, so that no message exposes them.
void SharedMemory::check_members() {
  for (int peer = 0; peer < size(); ++peer) {
    const bool exited = region_->has_exited(peer);
    const auto theirs = announced_here(peer);
    if (theirs && theirs->sequence < signature_.sequence && exited) fail_exited(peer);
    if (theirs && theirs->sequence == signature_.sequence && *theirs != signature_) {
      fail(describe_mismatch(rank_, signature_, peer, *theirs));
    }
  }
}

std::string SharedMemory::describe_stall(int peer, double seconds) const {
  std::string absent;
  for (int other = 0; other < size(); ++other) {
    const auto theirs = announced_here(other);
    if (theirs && theirs->sequence < signature_.sequence) {
      absent += concat(absent.empty() ? "" : ", ", "rank ", other);
    }
  }
  if (absent.empty()) absent = peer == kNobody ? "another rank" : concat("rank ", peer);
  return concat("rank ", rank_, " has waited ", static_cast<int>(seconds), " s for ", absent,
                " in collective ", signature_.sequence, ", ", describe(signature_));
}

void SharedMemory::fail_exited(int peer) {
  fail(concat("rank ", peer, " exited while rank ", rank_, " was waiting for it in collective ",
              signature_.sequence, ", ", describe(signature_)),
       peer);
}

void SharedMemory::fail(const std::string& reason, int exited_rank) {
  region_->fail({reason, exited_rank});
  check_group();  // an earlier failure is the real cause
  throw Error(reason);
}

}  // namespace shoal
