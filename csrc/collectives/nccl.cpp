#include "collectives/nccl.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <utility>

namespace shoal {
namespace {

constexpr size_t kFusedBytes = 64 << 20;
constexpr size_t kGrain = 16;  // pieces start at multiples of this many values, for wide loads

// From nccl.h, where these have not changed since NCCL 2.0.
using UniqueId = std::array<char, 128>;
constexpr int kNcclSum = 0, kNcclFloat32 = 7, kNcclFloat64 = 8;

}  // namespace

struct Nccl::Library {
  explicit Library(const std::string& path) : handle(dlopen(path.c_str(), RTLD_NOW)) {
    if (!handle) throw Error(concat("cannot load NCCL: ", dlerror()));
    find(get_unique_id, "ncclGetUniqueId");
    find(init_rank, "ncclCommInitRank");
    find(all_reduce, "ncclAllReduce");
    find(abort, "ncclCommAbort");
    find(error_string, "ncclGetErrorString");
  }

  template <class Function>
  void find(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    if (!function) throw Error(concat("cannot use NCCL: ", dlerror()));
  }

  void check(int status, const char* doing) const {
    if (status == 0) return;
    throw Error(concat("NCCL cannot ", doing, ": ", error_string(status),
                       ". It needs a GPU for each worker; NCCL_DEBUG=WARN shows more"));
  }

  void* handle;
  int (*get_unique_id)(UniqueId*);
  int (*init_rank)(void** communicator, int size, UniqueId, int rank);
  int (*all_reduce)(const void*, void*, size_t, int type, int op, void* communicator, void* stream);
  int (*abort)(void* communicator);
  const char* (*error_string)(int);
};

// A stretch of one buffer, and its place in the fused one.
struct Nccl::Piece {
  Buffer part;
  size_t place;
};

Nccl::Nccl(const std::string& library, Transport& host, const Device& device)
    : library_(new Library(library)), fused_(allocate(device, 2 * kFusedBytes)) {
  const auto queue = Queue::open(device);  // NCCL takes the current device
  queue->clear(fused_.get(), kFusedBytes);
  queue->finish();
  UniqueId id{};
  if (host.rank() == 0) library_->check(library_->get_unique_id(&id), "start");
  id = share_with_all(host, id)[0];
  library_->check(library_->init_rank(&communicator_, host.size(), id, host.rank()), "connect");
}

// Unlike ncclCommDestroy, this waits for no other rank.
Nccl::~Nccl() { library_->abort(communicator_); }

bool Nccl::handles(const Collective& collective) {
  return collective.kind == Kind::kAllReduce && collective.wire == Wire::kUnchanged &&
         (collective.op == ReduceOp::kSum || collective.op == ReduceOp::kMean) &&
         std::all_of(collective.buffers.begin(), collective.buffers.end(),
                     [](const Buffer& buffer) { return is_floating(buffer.dtype); });
}

double Nccl::all_reduce(const Collective& collective, Queue& queue,
                        const std::function<double(double)>& meet) {
  total_weight_ = meet(collective.weight);
  for (size_t index = 0; index < kFloatingDTypes; ++index) {
    const auto type = static_cast<DType>(index);
    const size_t room = kFusedBytes / kernels().reducer(type, collective.op).partial_size;
    std::vector<Piece> pieces;
    size_t length = 0;
    for (const Buffer& buffer : collective.buffers) {
      for (size_t at = 0; buffer.dtype == type && at < buffer.count;) {
        const size_t count = std::min(buffer.count - at, room - length), skip = at * size_of(type);
        pieces.push_back({{static_cast<const std::byte*>(buffer.input) + skip,
                           static_cast<std::byte*>(buffer.output) + skip, count, type},
                          length});
        at += count;
        length += (count + kGrain - 1) / kGrain * kGrain;
        if (length < room) continue;
        reduce_pieces(collective, pieces, std::exchange(length, 0), queue, meet);
        pieces.clear();
      }
    }
    if (length > 0) reduce_pieces(collective, pieces, length, queue, meet);
  }
  return total_weight_;
}

void Nccl::reduce_pieces(const Collective& collective, const std::vector<Piece>& pieces,
                         size_t length, Queue& queue, const std::function<double(double)>& meet) {
  const DType type = pieces[0].part.dtype;
  const size_t partial_size = kernels().reducer(type, collective.op).partial_size;
  const auto fused = [&](size_t place) { return fused_.get() + place * partial_size; };
  const auto spare = [&](size_t place) {
    return fused_.get() + kFusedBytes + place * size_of(type);
  };

  if (collective.weight == 0) {  // left out, not multiplied: it may hold NaN
    queue.clear(fused(0), length * partial_size);
  } else {
    for (const auto& [part, place] : pieces) {
      const Operand input = {part.input, false, collective.weight};
      queue.reduce(type, collective.op, {&input, 1, {fused(place)}, part.count, false, 0});
    }
  }
  queue.finish();
  meet(1);
  library_->check(library_->all_reduce(fused(0), fused(0), length,
                                       partial_size == 4 ? kNcclFloat32 : kNcclFloat64, kNcclSum,
                                       communicator_, collective.device.stream),
                  "all-reduce");
  meet(1);  // from here on, no rank can hold up another's stream

  const double share = collective.share, divisor = total_weight_ == 0 ? 1 : total_weight_;
  for (const auto& [part, place] : pieces) {
    const Operand sum = {fused(place), true, total_weight_};
    void* const result = share == 1 ? part.output : spare(place);
    queue.reduce(type, collective.op, {&sum, 1, {result}, part.count, true, divisor});
  }
  if (share != 1) {
    for (const auto& [part, place] : pieces) {
      queue.blend(type, part.output, 1 - share, part.input, share, spare(place), part.count);
    }
  }
  queue.finish();
}

}  // namespace shoal
