#include "collectives/nccl.h"

#include <dlfcn.h>

#include <array>

namespace shoal {
namespace {

constexpr size_t kFusedBytes = 64 << 20;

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

Nccl::Nccl(const std::string& library, Transport& host, const Device& device)
    : library_(new Library(library)), handover_(device, kFusedBytes) {
  const auto queue = Queue::open(device);  // NCCL takes the current device
  UniqueId id{};
  if (host.rank() == 0) library_->check(library_->get_unique_id(&id), "start");
  id = share_with_all(host, id)[0];
  library_->check(library_->init_rank(&communicator_, host.size(), id, host.rank()), "connect");
}

// Unlike ncclCommDestroy, this waits for no other rank.
Nccl::~Nccl() { library_->abort(communicator_); }

double Nccl::all_reduce(const Collective& collective, Queue& queue,
                        const std::function<double(double)>& meet) {
  const auto sum = [&](void* data, size_t count, DType type) {
    meet(1);
    library_->check(library_->all_reduce(data, data, count,
                                         type == DType::kFloat32 ? kNcclFloat32 : kNcclFloat64,
                                         kNcclSum, communicator_, collective.device.stream),
                    "all-reduce");
    meet(1);  // from here on, no rank can hold up another's stream
  };
  const double total_weight = meet(collective.weight);
  handover_.all_reduce(collective, queue, total_weight, sum);
  return total_weight;
}

}  // namespace shoal
