#include "collectives/gpu_path.h"

#include <numeric>
#include <utility>

#include "collectives/through_host.h"
#include "cuda/runtime.h"

namespace shoal {
namespace {

// On the GPU, each hop costs a launch and a wait. Through the host, each buffer costs two copies.
bool is_small(const Collective& collective) {
  constexpr size_t kMostBytes = 256 << 10, kBytesForEachBuffer = 32 << 10;
  size_t bytes = 0;
  for (const Buffer& buffer : collective.buffers) {
    bytes += kBytesForEachBuffer + buffer.count * size_of(buffer.dtype);
  }
  return bytes <= kMostBytes;
}

}  // namespace

// A forked child, such as a data loader, can use neither CUDA nor NCCL, not even to close them.
GpuPath::~GpuPath() {
  if (getpid() == process_) return;
  gpu_transport_.release();
  runner_.release();
  nccl_.release();
  new Memory(std::move(norms_));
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
  const Engine engine = choose(collective, plan, all_reduce, nccl, *queue);
  if (!engine) {
    return through_host(collective, mirror_, [&](const Collective& copy) {
      return host_.run(copy, plan, *Queue::open({}));
    });
  }
  if (!collective.norms) return engine(collective);
  Collective unmeasured = collective;
  unmeasured.norms = nullptr;
  collective.norms[0] += measure(collective, Place::kInput, *queue);
  const double total_weight = engine(unmeasured);
  collective.norms[1] += measure(collective, Place::kOutput, *queue);
  return total_weight;
}

// What runs the call on the GPU, which it sets up at first. Empty if the host is to run it.
GpuPath::Engine GpuPath::choose(const Collective& collective, const Plan& plan,
                                const Plan& all_reduce, const std::string& nccl, Queue& queue) {
  if (transport_.is_emulated()) return {};
  const Device& device = collective.device;
  const auto meet = [&](double weight) { return host_.meet(all_reduce, weight); };
  if (!nccl.empty() && Handover::handles(collective)) {
    const auto engine = [&, meet](const Collective& call) {
      return nccl_->all_reduce(call, queue, meet);
    };
    if (!nccl_) {
      nccl_ = std::make_unique<Nccl>(nccl, transport_, device);
      check_against_host(engine, device, all_reduce);
    }
    return engine;
  }

  if (is_small(collective)) return {};
  if (!std::exchange(connected_, true) && !cuda::build().empty()) {
    gpu_transport_ = transport_.for_gpu(device);
    if (!gpu_transport_) return {};
    runner_ = std::make_unique<Runner>(*gpu_transport_, Device{device.index});
    check_against_host(
        [&](const Collective& call) { return runner_->run(call, all_reduce, queue); }, device,
        all_reduce);
  }
  if (!runner_) return {};
  return [&, meet](const Collective& call) {
    const double total_weight = runner_->run(call, plan, queue);
    meet(1);  // a rank's outbox goes when it exits, so none returns while another reads
    return total_weight;
  };
}

// The squared norm of all the inputs, or of all the outputs.
double GpuPath::measure(const Collective& collective, Place place, Queue& queue) {
  std::vector<double> norms(collective.buffers.size());
  const size_t bytes = norms.size() * sizeof(double);
  if (norms_room_ < bytes) norms_ = allocate(collective.device, norms_room_ = bytes);
  auto* norm = reinterpret_cast<double*>(norms_.get());
  for (const Buffer& buffer : collective.buffers) {
    const void* const data = place == Place::kInput ? buffer.input : buffer.output;
    queue.dot(buffer.dtype, norm++, data, data, buffer.count);
  }
  queue.flush();
  transfer(collective.device, norms.data(), norms_.get(), bytes);
  return std::accumulate(norms.begin(), norms.end(), 0.0);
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
