// The few MPI calls that Shoal makes. They are found at run time, so the build needs no MPI, and
// one build works with every MPI that mpi4py can load.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kernels/types.h"

namespace shoal {

// Any thread may call it, but only one at a time with the same request. A failure throws Error.
class MpiLibrary {
 public:
  static constexpr int kAnyone = -1;

  enum Tag { kData, kHeartbeat, kFetch, kFetched, kUnused };

  struct Request {
    uint64_t handle = 0;
    int peer = kAnyone;
    bool pending = false;
  };

  // What differs between MPIs, as shoal.comm.mpi reads it from mpi4py.
  struct Binding {
    std::string module;  // a loaded shared object that links to MPI
    size_t handle_bytes;
    std::map<std::string, int64_t> constants;  // by their names in MPI, less the prefix
  };

  // `hosts` names each rank's host, for errors.
  static std::unique_ptr<MpiLibrary> bind(const Binding& binding, std::vector<std::string> hosts);

  virtual ~MpiLibrary() = default;

  // A confirmed send completes only once a receive has taken it.
  virtual Request send(const void* data, size_t bytes, int peer, Tag tag, bool confirmed) = 0;
  virtual Request receive(void* data, size_t most_bytes, int peer, Tag tag) = 0;
  virtual Request barrier() = 0;

  // Both let MPI work, which it does only inside its own calls.
  virtual bool completes(Request& request) = 0;
  virtual void progress() = 0;

  virtual void cancel(Request& receive) = 0;

  // MPI's own all-reduce of float32 or float64 among `members`, in place.
  virtual void sum(const std::vector<int>& members, void* data, size_t count, DType type) = 0;

  // `action` runs first when MPI is finalized, whoever does that.
  virtual void before_finalizing(std::function<void()> action) = 0;
  virtual void finalize() = 0;
};

}  // namespace shoal
