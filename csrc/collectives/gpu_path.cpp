#include "collectives/gpu_path.h"

namespace shoal {

// A forked child, such as a data loader, can use neither CUDA nor NCCL, not even to close them.
GpuPath::~GpuPath() {
  if (getpid() == process_) return;
  gpu_transport_.release();
  runner_.release();
  nccl_.release();
}

double GpuPath::run(const Collective& collective, const Plan& plan, const Plan& all_reduce,
                    const std::string& nccl) {
  const Device& device = collective.device;
  if (index_ == Device::kHost) index_ = device.index;
  if (index_ != device.index) {
    throw Error(
        concat("a worker uses one GPU: this one has used ", index_, ", and now ", device.index));
  }
  const auto queue = Queue::open(device);
  const auto meet = [&](double weight) { return host_.meet(all_reduce, weight); };

  if (!nccl.empty() && Nccl::handles(collective)) {
    const auto engine = [&](const Collective& call) {
      return nccl_->all_reduce(call, *queue, meet);
    };
    if (!nccl_) {
      nccl_ = std::make_unique<Nccl>(nccl, transport_, device);
      check_against_host(engine, device, all_reduce);
    }
    return engine(collective);
  }

  if (!runner_) {
    gpu_transport_ = transport_.for_gpu(device);
    runner_ = std::make_unique<Runner>(*gpu_transport_, Device{device.index});
    check_against_host(
        [&](const Collective& call) { return runner_->run(call, all_reduce, *queue); }, device,
        all_reduce);
  }
  const double total_weight = runner_->run(collective, plan, *queue);
  meet(1);  // a rank's outbox goes when it exits, so none returns while another reads
  return total_weight;
}

// A driver, a kernel or a link that is at fault must not reach a model. The numbers are whole, so
// that their sum is the same in any order.
void GpuPath::check_against_host(const Engine& engine, const Device& device,
                                 const Plan& all_reduce) {
  std::vector<float> expected(5003), actual(expected.size());
  for (size_t i = 0; i < expected.size(); ++i) expected[i] = i % 61 + transport_.rank();
  const size_t bytes = expected.size() * sizeof(float);
  const Memory data = allocate(device, bytes);
  transfer(device, data.get(), expected.data(), bytes);

  Collective mean{Kind::kAllReduce, ReduceOp::kMean, 0, 1, 0, {}};
  mean.buffers = {{expected.data(), expected.data(), expected.size(), DType::kFloat32}};
  host_.run(mean, all_reduce, *Queue::open({}));
  mean.buffers[0].input = mean.buffers[0].output = data.get();
  mean.device = device;
  engine(mean);
  transfer(device, actual.data(), data.get(), bytes);
  if (actual != expected)
    throw Error("a test reduction on the GPU differs from the same on the CPU");
}

}  // namespace shoal
