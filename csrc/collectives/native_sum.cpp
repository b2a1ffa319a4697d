#include "collectives/native_sum.h"

namespace shoal {
namespace {

constexpr size_t kFusedBytes = 16 << 20;
constexpr size_t kSamples = 256;

template <class T>
uint64_t hash_samples(uint64_t hash, const T* values, size_t count) {
  for (size_t i = 0; i < count; i += count / kSamples + 1) {
    const double value = std::isnan(values[i]) ? 0 : values[i];  // a NaN's bits mean nothing
    uint64_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    hash = hash_step(hash, bits);
  }
  return hash;
}

void measure(const Collective& collective, Queue& queue, bool outputs) {
  for (const Buffer& buffer : collective.buffers) {
    const void* const data = outputs ? buffer.output : buffer.input;
    double norm;
    queue.dot(buffer.dtype, &norm, data, data, buffer.count);
    collective.norms[outputs] += norm;
  }
}

}  // namespace

NativeSum::NativeSum(Transport::OwnSum sum, int size)
    : sum_(std::move(sum)), size_(size), handover_({}, kFusedBytes) {}

double NativeSum::all_reduce(const Collective& collective,
                             const std::function<double(double)>& meet) {
  const auto queue = Queue::open({});
  if (collective.norms) measure(collective, *queue, false);
  const double total_weight = meet(collective.weight);
  uint64_t hash = 0;
  handover_.all_reduce(collective, *queue, total_weight, [&](void* data, size_t count, DType type) {
    sum_(data, count, type);
    hash = type == DType::kFloat32 ? hash_samples(hash, static_cast<float*>(data), count)
                                   : hash_samples(hash, static_cast<double*>(data), count);
  });
  // The standard only advises that every rank gets the same bits. Doubles add up 40 bits exactly.
  const double own = 1 + (hash >> 24);
  if (meet(own) != size_ * own) {
    throw Error(
        "MPI's all-reduce gave the ranks different results, so their models would drift "
        "apart: use another topology, or another of this MPI's algorithms");
  }
  if (collective.norms) measure(collective, *queue, true);
  return total_weight;
}

}  // namespace shoal
