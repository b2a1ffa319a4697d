// Runs a group's collectives on GPU memory: by NCCL, by the executor, or through the host.
#pragma once

#include <unistd.h>

#include "collectives/nccl.h"
#include "collectives/runner.h"
#include "kernels/mirror.h"

namespace shoal {

class GpuPath {
 public:
  // `host` runs on the host's memory, over `transport`.
  GpuPath(Transport& transport, Runner& host) : transport_(transport), host_(host) {}
  ~GpuPath();

  // Runs a collective that has begun, and returns its total weight. `all_reduce` is a plan for
  // small data. `nccl` is the library to hand sums and means to, or is empty.
  double run(const Collective& collective, const Plan& plan, const Plan& all_reduce,
             const std::string& nccl);

 private:
  using Engine = std::function<double(const Collective&)>;

  Engine choose(const Collective& collective, const Plan& plan, const Plan& all_reduce,
                const std::string& nccl, Queue& queue);
  double measure(const Collective& collective, Place place, Queue& queue);
  void check_against_host(const Engine& engine, const Device& device, const Plan& all_reduce);

  Transport& transport_;
  Runner& host_;
  int index_ = Device::kHost;
  bool connected_ = false;
  std::unique_ptr<Transport> gpu_transport_;  // null if the ranks' GPUs cannot reach each other
  std::unique_ptr<Runner> runner_;
  std::unique_ptr<Nccl> nccl_;
  Mirror mirror_;
  Memory norms_;
  size_t norms_room_ = 0;
  const pid_t process_ = getpid();
};

}  // namespace shoal
