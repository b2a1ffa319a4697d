// This process's place in an MPI job, from joining it until the process exits.
//
// MPI works only inside its own calls. A collective makes those itself, with no hand-over between
// threads. One thread makes them the rest of the time: it finishes sends, answers fetches,
// exchanges heartbeats, and ends the process if the job is doomed.
#pragma once

#include <unistd.h>

#include <condition_variable>
#include <thread>

#include "transport/channels.h"
#include "transport/courier.h"
#include "transport/heartbeat.h"
#include "transport/transport.h"

namespace shoal {

// How long to sleep between polls of MPI, when nothing has happened for `idle`.
Nanoseconds polling_pause(Nanoseconds idle, Nanoseconds longest = std::chrono::milliseconds(1));

class Network {
 public:
  // `region` is this host's, with a place for every rank of the job. `hosts` names each rank's.
  Network(std::unique_ptr<MpiLibrary> library, std::shared_ptr<Region> region, int rank,
          std::vector<std::string> hosts, double host_timeout);
  ~Network();

  // Keeps `network` until the process exits, and leaves the job then.
  static void leave_at_exit(std::shared_ptr<Network> network);

  int rank() const { return rank_; }
  bool is_near(int peer) const { return near_[peer]; }
  const std::shared_ptr<Region>& region() const { return region_; }
  MpiLibrary& library() { return *library_; }
  Channels& channels() { return channels_; }

  void offer(uint32_t id, size_t bytes, Courier::Shelf shelf);
  void fetch(int peer, uint32_t id, const Memory& place, size_t bytes, const Cancelled& cancelled);

  // Tells the thread that there is work.
  void wake();
  // This process is on its way out, after an error. If it takes long, the job ends without it.
  void give_up(const std::string& reason);
  // Returns once every rank has called it, and serves the others meanwhile.
  void leave();

 private:
  enum class Phase { kWorking, kWaiting, kFallingSilent, kClosing, kClosed };

  void run();
  bool work(double seconds);
  void watch_neighbours();
  void wind_down();
  void end_if_overdue(double seconds);
  void spread_doom(const std::string& how);

  const std::unique_ptr<MpiLibrary> library_;
  const std::shared_ptr<Region> region_;
  const int rank_;
  const std::vector<std::string> hosts_;
  const double host_timeout_;
  const pid_t process_ = getpid();
  std::vector<bool> near_;
  Channels channels_;
  Courier courier_;
  std::optional<Heartbeat> heartbeat_;  // on the lowest rank of a host

  // The thread's own.
  MpiLibrary::Request barrier_;
  double since_watched_ = 0, since_given_up_ = 0, since_doomed_ = 0, since_finalizing_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<Phase> phase_ = Phase::kWorking;
  std::atomic<bool> finalizing_ = false;
  bool woken_ = false, leaving_ = false, stopping_ = false, told_of_doom_ = false;
  std::string last_words_;
  std::thread thread_;
};

}  // namespace shoal
