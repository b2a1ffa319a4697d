// The transport of a job that MPI started: shared memory to the ranks of this host, and MPI to the
// rest. The waiting and its checks are those of shared memory, on a region that heartbeats keep
// informed of the other hosts.
#pragma once

#include "transport/network.h"
#include "transport/shared_memory.h"

namespace shoal {

class Mpi final : public SharedMemory {
 public:
  // The settings of a host's region in a job of `size` ranks.
  static Region::Settings region_settings(int size, double timeout);

  explicit Mpi(std::shared_ptr<Network> network);

  Limits limits() const override;
  std::byte* reserve(const std::vector<int>& peers, size_t bytes) override;
  void send(const std::vector<int>& peers, size_t bytes, double weight) override;
  Message receive(int peer) override;
  void release(int peer) override;
  void forward(int peer, const std::vector<int>& peers, size_t bytes, double weight) override;
  void flush() override;
  std::unique_ptr<Transport> for_gpu(const Device& device) override;
  OwnSum own_sum(const std::vector<int>& members) override;

 private:
  struct Header;

  void progress() override;
  void doze(const std::function<bool()>& ready, Clock::time_point start) override;
  bool has_message(int peer) override;
  Nanoseconds idle_pause(int peer) const override;

  void divide(const std::vector<int>& peers);
  void make_room(size_t bytes);
  void send_near(const std::byte* data, size_t bytes, double weight);
  void send_far(Memory buffer, size_t bytes, double weight);
  Memory take_received(int peer);

  const std::shared_ptr<Network> network_;
  Channels& channels_;
  std::vector<int> near_, far_;             // the receivers of the message in hand
  Memory reserved_;                         // its buffer, if any of them is far
  std::vector<const std::byte*> received_;  // by peer, the data that receive() last returned
};

}  // namespace shoal
