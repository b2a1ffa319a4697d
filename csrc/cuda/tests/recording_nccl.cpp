#include "cuda/tests/recording_nccl.h"

#include <pthread.h>

#include <array>
#include <mutex>

#include "error.h"

namespace {

using UniqueId = std::array<char, 128>;
constexpr UniqueId kId = {'s', 't', 'a', 'n', 'd', '-', 'i', 'n'};
constexpr int kInvalidArgument = 4, kFloat32 = 7;

struct Rank {
  std::vector<std::string> calls;
  const void* input;
};

std::array<Rank, 8> ranks;
int size;
pthread_barrier_t barrier;

template <class T>
void add_up(void* output, size_t count) {
  std::vector<T> sum(count);
  pthread_barrier_wait(&barrier);
  for (int rank = 0; rank < size; ++rank) {
    for (size_t i = 0; i < count; ++i) sum[i] += static_cast<const T*>(ranks[rank].input)[i];
  }
  pthread_barrier_wait(&barrier);
  std::copy(sum.begin(), sum.end(), static_cast<T*>(output));
}

}  // namespace

std::vector<std::string>& nccl_calls(int rank) { return ranks[rank].calls; }

extern "C" {

int ncclGetUniqueId(UniqueId* id) {
  *id = kId;
  return 0;
}

int ncclCommInitRank(Rank** own, int count, UniqueId id, int rank) {
  static std::once_flag once;
  std::call_once(once, [&] { pthread_barrier_init(&barrier, nullptr, size = count); });
  (*own = &ranks[rank])->calls.push_back(shoal::concat("init ", count));
  return id == kId ? 0 : kInvalidArgument;
}

int ncclAllReduce(const void* input, void* output, size_t count, int type, int op, Rank* own,
                  void*) {
  own->calls.push_back(shoal::concat("all_reduce ", count, " type ", type, " op ", op));
  own->input = input;
  (type == kFloat32 ? add_up<float> : add_up<double>)(output, count);
  return 0;
}

int ncclCommAbort(Rank* own) {
  own->calls.push_back("abort");
  return 0;
}

const char* ncclGetErrorString(int) { return "invalid argument"; }
}
