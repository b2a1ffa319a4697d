// The arithmetic of an emulated network: when a message arrives, and how far a slow worker lags.
// Nothing here waits. Times are seconds on the steady clock, and bandwidths are bytes per second.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "transport/shared_file.h"

namespace shoal {

class Calendar;

// Between this rank's host and another, in each direction.
struct VirtualLink {
  double latency;
  double jitter;     // the latency varies evenly by up to this much either way
  double bandwidth;  // a limit of its own, or infinity
  bool shared;       // whether it also takes up the bandwidth of the hosts at its ends
};

// Time is cut into periods. In each, with some probability, the worker is slow.
struct Slowness {
  static constexpr int kRandom = -1;

  int worker = kRandom;  // or else one is drawn for each period
  double factor = 1;     // on the time between two communications
  double delay = 0;      // before each communication
  double period = 1;
  double probability = 1;
};

// One rank's access to it. Any thread may call it.
class VirtualNetwork {
 public:
  static constexpr size_t kStamps = 512;

  struct Passage {
    double left;  // the last byte, from the sender
    double arrived;
  };

  // What all ranks share. The first period of slowness begins at `origin`.
  static std::shared_ptr<SharedFile> create_file(int size, double origin);

  // `hosts[rank]` is less than the number of ranks.
  VirtualNetwork(std::shared_ptr<SharedFile> file, int rank, std::vector<int> hosts,
                 Slowness slowness, uint64_t seed);

  // Both are by host. A host can send and receive at its bandwidth at once.
  void set_links(std::vector<VirtualLink> links, std::vector<double> bandwidths);

  // Books a message from or to this rank, whose data is there at `ready`. The caller will book
  // nothing before `past`. Messages of one `draw` between two ranks have the same jitter.
  Passage carry(int from, int to, size_t bytes, double ready, double past, uint64_t draw);

  // How much longer this rank takes for what it has computed from `since` to `now`.
  double lag(double since, double now) const;
  // How late it comes to a communication.
  double delay(double now) const;

  // Where a sender tells a receiver when their message of this number arrives.
  double& stamp(int from, int to, uint64_t number) const;

 private:
  struct Header;
  struct Layout;

  uint64_t period_of(double time) const;
  bool is_slow(uint64_t period) const;
  double uniform(uint64_t stream, uint64_t draw) const;

  const std::shared_ptr<SharedFile> file_;
  const int rank_;
  const std::vector<int> hosts_;
  const size_t size_;
  const Slowness slowness_;
  const uint64_t seed_;
  Header* header_;
  Calendar *outgoing_, *incoming_, *lines_;
  double* stamps_;

  std::mutex links_mutex_;
  std::vector<VirtualLink> links_;
  std::vector<double> bandwidths_;
};

}  // namespace shoal
