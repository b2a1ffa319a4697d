#include "transport/network.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace shoal {
namespace {

using namespace std::chrono_literals;

constexpr Nanoseconds kIdlePause = 20ms;
constexpr double kWatchSeconds = 0.2;
// For a worker to raise the error and clean up, before it is ended.
constexpr double kGraceSeconds = 5;
// Longer gaps are not counted, so that a job which is suspended as a whole can go on.
constexpr double kLongestGapSeconds = 0.5;

std::vector<Heartbeat::Host> group_by_host(const std::vector<std::string>& names) {
  std::map<std::string, std::vector<int>> ranks;
  for (size_t rank = 0; rank < names.size(); ++rank) ranks[names[rank]].push_back(rank);
  std::vector<Heartbeat::Host> hosts;
  for (const auto& [name, members] : ranks) hosts.push_back({name, members});
  return hosts;
}

}  // namespace

Nanoseconds polling_pause(Nanoseconds idle, Nanoseconds longest) {
  return std::clamp<Nanoseconds>(idle / 16, 20us, longest);
}

Network::Network(std::unique_ptr<MpiLibrary> library, std::shared_ptr<Region> region, int rank,
                 std::vector<std::string> hosts, double host_timeout)
    : library_(std::move(library)),
      region_(std::move(region)),
      rank_(rank),
      hosts_(std::move(hosts)),
      host_timeout_(host_timeout),
      channels_(*library_, hosts_.size()),
      courier_(*library_, rank) {
  for (const std::string& host : hosts_) near_.push_back(host == hosts_[rank]);
  const std::vector<Heartbeat::Host> grouped = group_by_host(hosts_);
  for (size_t host = 0; host < grouped.size(); ++host) {
    if (grouped[host].ranks[0] != rank) continue;
    heartbeat_.emplace(*library_, *region_, grouped, host, host_timeout);
  }
  thread_ = std::thread([this] { run(); });
  pthread_setname_np(thread_.native_handle(), "shoal-network");
}

Network::~Network() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake();
  thread_.join();
}

// Only on_exit() learns the exit status. A worker that fails must not finalize MPI, which would
// wait for the others; its launcher then stops them.
void Network::leave_at_exit(std::shared_ptr<Network> network) {
  Network* const kept = (new std::shared_ptr(std::move(network)))->get();
  kept->library_->before_finalizing([kept] { kept->leave(); });
  const auto on_status = [](int status, void* argument) {
    Network& self = *static_cast<Network*>(argument);
    if (getpid() != self.process_ || self.phase_ == Phase::kClosed) return;
    if (status != 0) return self.spread_doom(concat("exited with code ", status));
    self.leave();
    self.finalizing_ = true;
    try {
      self.library_->finalize();
    } catch (const Error& error) {
      std::fprintf(stderr, "shoal: %s\n", error.what());
    }
    self.finalizing_ = false;
  };
  on_exit(on_status, kept);
}

void Network::offer(uint32_t id, size_t bytes, Courier::Shelf shelf) {
  courier_.offer(id, bytes, std::move(shelf));
  wake();
}

void Network::fetch(int peer, uint32_t id, const Memory& place, size_t bytes,
                    const Cancelled& cancelled) {
  const Clock::time_point start = Clock::now();
  Clock::time_point last = start;
  double waited = 0;
  courier_.fetch(peer, id, place, bytes, [&] {
    const Clock::time_point now = Clock::now();
    std::this_thread::sleep_for(polling_pause(now - start, 200us));
    if (now - last < 50ms) return;
    waited += std::min(Seconds(now - std::exchange(last, now)).count(), kLongestGapSeconds);
    const bool late = waited >= region_->settings().timeout;
    if (late || (cancelled && cancelled())) {
      region_->fail({concat("rank ", rank_, late ? " timed out" : " was interrupted",
                            " in a fetch from rank ", peer, " on host ", hosts_[peer]),
                     -1});
    }
    if (const auto failure = region_->failure()) throw Error(failure->reason);
  });
}

void Network::wake() {
  const std::lock_guard lock(mutex_);
  woken_ = true;
  changed_.notify_all();
}

void Network::give_up(const std::string& reason) {
  if (getpid() != process_) return;
  const std::lock_guard lock(mutex_);
  last_words_ = reason;
}

void Network::leave() {
  if (getpid() != process_) return;
  std::unique_lock lock(mutex_);
  if (!last_words_.empty()) {  // mpi4py finalizes MPI even after an exception
    lock.unlock();
    spread_doom({});
    std::fflush(nullptr);
    _exit(1);
  }
  region_->mark_exited(rank_);
  leaving_ = woken_ = true;
  changed_.notify_all();
  changed_.wait(lock, [&] { return phase_ == Phase::kClosed; });
}

void Network::spread_doom(const std::string& how) {
  std::unique_lock lock(mutex_);
  region_->doom(concat("rank ", rank_, " on host ", hosts_[rank_], " ",
                       last_words_.empty() ? how : last_words_));
  woken_ = true;
  changed_.notify_all();
  if (heartbeat_) changed_.wait_for(lock, 1s, [&] { return told_of_doom_; });
  stopping_ = true;  // before MPI's own destructors run
  changed_.notify_all();
  changed_.wait_for(lock, 1s, [&] { return phase_ == Phase::kClosed; });
}

void Network::run() {
  Clock::time_point last = Clock::now(), active = last;
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const bool woken = std::exchange(woken_, false), leaving = leaving_;
    lock.unlock();
    const Clock::time_point now = Clock::now();
    const double seconds =
        std::min(Seconds(now - std::exchange(last, now)).count(), kLongestGapSeconds);
    const uint64_t served = courier_.pieces_served();
    const Phase phase = phase_;
    bool busy = false;
    try {
      if (phase != Phase::kClosed) busy = work(seconds);
      if (leaving && !region_->is_doomed()) wind_down();
    } catch (const std::exception& error) {
      region_->doom(concat("on host ", hosts_[rank_], ", ", error.what()));
    }
    if (woken || served != courier_.pieces_served() || phase != phase_) active = now;
    lock.lock();
    end_if_overdue(seconds);
    told_of_doom_ = heartbeat_ && heartbeat_->has_told_of_doom();
    if (told_of_doom_ || phase != phase_) changed_.notify_all();
    const Nanoseconds pause = busy || courier_.has_offers() ? polling_pause(now - active)
                              : leaving ? polling_pause(now - active, kIdlePause)
                                        : kIdlePause;
    changed_.wait_for(lock, pause, [&] { return woken_ || stopping_; });
  }
  phase_ = Phase::kClosed;
  changed_.notify_all();
}

// True while this rank has data on its way out.
bool Network::work(double seconds) {
  if ((since_watched_ += seconds) >= kWatchSeconds) watch_neighbours();
  if (heartbeat_) heartbeat_->beat(seconds);
  const bool serving = courier_.serve();
  return channels_.advance() || serving;
}

// Not every launcher stops a job when one of its processes is killed.
void Network::watch_neighbours() {
  since_watched_ = 0;
  for (size_t peer = 0; peer < hosts_.size() && phase_ <= Phase::kWaiting; ++peer) {
    const int pid = near_[peer] ? region_->pid(peer) : 0;
    if (pid == 0 || kill(pid, 0) == 0) continue;
    region_->doom(concat("rank ", peer, " on host ", hosts_[peer], " has died"));
  }
}

// After the first barrier no rank needs another. After the second no heartbeat is on its way, as
// MPI_Finalize requires.
void Network::wind_down() {
  if (phase_ == Phase::kWorking) {
    barrier_ = library_->barrier();
    phase_ = Phase::kWaiting;
  }
  if (phase_ == Phase::kWaiting && library_->completes(barrier_)) phase_ = Phase::kFallingSilent;
  if (phase_ == Phase::kFallingSilent && (!heartbeat_ || heartbeat_->falls_silent())) {
    barrier_ = library_->barrier();
    phase_ = Phase::kClosing;
  }
  if (phase_ == Phase::kClosing && library_->completes(barrier_)) {
    if (heartbeat_) heartbeat_->close();
    courier_.close();
    channels_.close();
    phase_ = Phase::kClosed;
  }
}

// The worker may be computing, asleep, or inside a call of MPI's that will never return.
void Network::end_if_overdue(double seconds) {
  if (!last_words_.empty() && (since_given_up_ += seconds) >= kGraceSeconds) {
    region_->doom(concat("rank ", rank_, " on host ", hosts_[rank_], " ", last_words_));
  }
  if (finalizing_ && (since_finalizing_ += seconds) >= host_timeout_) {
    region_->doom(concat("MPI_Finalize has not returned on host ", hosts_[rank_]));
  }
  if (!region_->is_doomed()) return;
  since_doomed_ += seconds;
  const bool told = !heartbeat_ || heartbeat_->has_told_of_doom() || since_doomed_ >= 1;
  if (since_doomed_ < kGraceSeconds && !(leaving_ && told)) return;
  const auto failure = region_->failure();
  std::fprintf(stderr, "shoal: rank %d ends: %s\n", rank_, failure ? failure->reason.c_str() : "");
  _exit(1);
}

}  // namespace shoal
