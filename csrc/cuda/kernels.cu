// The CUDA kernels. None waits for another block, kernel or process.
#include <map>
#include <mutex>

#include "cuda/batching.h"
#include "cuda/checked.h"

namespace shoal::cuda {
namespace {

constexpr unsigned kWarp = 32;
// On a multiprocessor, at least. Without a figure, the compiler spills registers to fit more.
constexpr unsigned kBlocks = 4;

// Thread 0 gets the sum of the block's values, in the order of Dot::pairwise.
__device__ double block_sum(double value) {
  __shared__ double warps[kThreads / kWarp];
  for (unsigned stride = 1; stride < kWarp; stride *= 2) {
    value += __shfl_down_sync(~0u, value, stride);
  }
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return threadIdx.x == 0 ? Dot::pairwise<kThreads / kWarp>(warps) : 0;
}

template <class Work>
__global__ __launch_bounds__(kThreads,
                             kBlocks) void run_elementwise(const __grid_constant__ Launch launch) {
  Work::run(launch, blockIdx.x, threadIdx.x);
}

template <class Work>
__global__ __launch_bounds__(kThreads,
                             kBlocks) void start_dots(const __grid_constant__ Launch launch,
                                                      double* sums) {
  const double sum = block_sum(Work::run(launch, blockIdx.x, threadIdx.x));
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

__global__ __launch_bounds__(kThreads,
                             kBlocks) void finish_dots(const __grid_constant__ Launch launch,
                                                       double* sums) {
  const double sum = block_sum(sum_of_blocks(launch, sums, blockIdx.x, threadIdx.x));
  void* result = launch.pointers[blockIdx.x * launch.recipe.pointers];
  if (threadIdx.x == 0) *static_cast<double*>(result) = sum;
}

// The device's default pool returns its memory at every synchronisation, which is slow.
cudaMemPool_t pool_of(int index) {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const std::lock_guard lock(mutex);
  if (pools.count(index)) return pools[index];
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, index};
  cudaMemPool_t pool;
  check(cudaMemPoolCreate(&pool, &properties), "make a memory pool");
  uint64_t kept = UINT64_MAX;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept), "keep a pool");
  return pools[index] = pool;
}

class Launcher {
 public:
  explicit Launcher(const Device& device)
      : current_(device), index_(device.index), stream_(stream_of(device)) {}

  template <class Work>
  void elementwise(const Launch& launch) {
    run_elementwise<Work><<<launch.blocks(), kThreads, 0, stream_>>>(launch);
    check(cudaGetLastError(), "start a kernel");
  }

  template <class Work>
  void dot(const Launch& launch) {
    double* sums;
    check(cudaMallocFromPoolAsync(&sums, launch.blocks() * sizeof *sums, pool_of(index_), stream_),
          "allocate for a dot product");
    start_dots<Work><<<launch.blocks(), kThreads, 0, stream_>>>(launch, sums);
    finish_dots<<<launch.tasks, kThreads, 0, stream_>>>(launch, sums);
    cudaFreeAsync(sums, stream_);
    check(cudaGetLastError(), "start a kernel");
  }

  void wait() { check(cudaStreamSynchronize(stream_), "finish the stream's work"); }

 private:
  const Using current_;
  const int index_;
  const cudaStream_t stream_;
};

}  // namespace

std::unique_ptr<Queue> open_queue(const Device& device) {
  return std::make_unique<BatchingQueue<Launcher>>(device);
}

}  // namespace shoal::cuda
