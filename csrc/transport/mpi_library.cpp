#include "transport/mpi_library.h"

#include <dlfcn.h>

#include <cstring>

namespace shoal {
namespace {

// A handle is an int in MPICH and its relatives, and a pointer in Open MPI and the standard ABI.
template <class Handle>
class Bound final : public MpiLibrary {
 public:
  Bound(const Binding& binding, std::vector<std::string> hosts)
      : module_(dlopen(binding.module.c_str(), RTLD_LAZY | RTLD_NOLOAD)),
        constants_(binding.constants),
        hosts_(std::move(hosts)) {}

  Request send(const void* data, size_t bytes, int peer, Tag tag, bool confirmed) override {
    return start(peer, confirmed ? issend_ : isend_, data, bytes, byte_, peer, tag, world_);
  }

  Request receive(void* data, size_t most_bytes, int peer, Tag tag) override {
    return start(peer, irecv_, data, most_bytes, byte_, peer == kAnyone ? any_source_ : peer, tag,
                 world_);
  }

  Request barrier() override { return start(kAnyone, ibarrier_, world_); }

  bool completes(Request& request) override {
    if (!request.pending) return true;
    Handle handle = static_cast<Handle>(request.handle);
    int done = 0;
    Status status;
    request.pending = false;  // an error completes it too
    check(test_(&handle, &done, &status), request.peer);
    request.pending = !done;
    return done;
  }

  void progress() override {
    int found;
    Status status;
    check(iprobe_(any_source_, kUnused, world_, &found, &status));
  }

  void cancel(Request& receive) override {
    if (!receive.pending) return;
    Handle handle = static_cast<Handle>(receive.handle);
    check(cancel_(&handle));
    while (!completes(receive)) continue;
  }

  void sum(const std::vector<int>& members, void* data, size_t count, DType type) override {
    check(allreduce_(in_place_, data, count, type == DType::kFloat32 ? float_ : double_, sum_,
                     communicator(members)));
  }

  // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
  void before_finalizing(std::function<void()> action) override {
    action_ = std::move(action);
    const auto never_copy = [](Handle, int, void*, void*, void*, int* copied) {
      return *copied = 0;
    };
    const auto on_delete = [](Handle, int, void* self, void*) {
      static_cast<Bound*>(self)->action_();
      return 0;
    };
    int key;
    check(create_keyval_(never_copy, on_delete, &key, nullptr));
    check(set_attr_(constant("COMM_SELF"), key, this));
  }

  void finalize() override { check(finalize_()); }

 private:
  struct Status {
    int64_t room[8];  // more than any MPI's
  };

  template <class... Arguments>
  using Call = int (*)(Arguments...);

  // Converts to whichever type of function it initialises.
  struct Symbol {
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
    void* address;
  };

  Symbol find(const char* name) const {
    void* const address = module_ ? dlsym(module_, name) : nullptr;
    if (!address) throw Error(concat("this MPI has no ", name, ": Shoal needs MPI 3.0 or later"));
    return {address};
  }

  Handle constant(const char* name) const { return static_cast<Handle>(constants_.at(name)); }

  template <class Function, class... Arguments>
  Request start(int peer, Function function, Arguments... arguments) {
    Handle handle;
    check(function(arguments..., &handle), peer);
    return {static_cast<uint64_t>(handle), peer, true};
  }

  void check(int code, int peer = kAnyone) const {
    if (code == 0) return;
    char text[4096] = "";
    int length;
    error_string_(code, text, &length);
    const char* const last_line = std::strrchr(text, '\n');  // MPICH's cause follows its stack
    throw Error(concat(peer == kAnyone
                           ? "MPI failed"
                           : concat("MPI lost the link to rank ", peer, " on host ", hosts_[peer]),
                       ": ", last_line && last_line[1] ? last_line + 1 : text));
  }

  Handle communicator(const std::vector<int>& members) {
    if (members.size() == hosts_.size()) return world_;
    if (const auto found = parts_.find(members); found != parts_.end()) return found->second;
    Handle all, some, part;
    check(comm_group_(world_, &all));
    check(group_incl_(all, members.size(), members.data(), &some));
    check(create_group_(world_, some, kUnused + 1, &part));
    check(group_free_(&all));
    check(group_free_(&some));
    return parts_[members] = part;
  }

  void* const module_;
  const std::map<std::string, int64_t> constants_;
  const std::vector<std::string> hosts_;
  std::map<std::vector<int>, Handle> parts_;
  std::function<void()> action_;

  const Handle world_ = constant("COMM_WORLD"), sum_ = constant("SUM"), byte_ = constant("BYTE"),
               float_ = constant("FLOAT"), double_ = constant("DOUBLE");
  const int any_source_ = constants_.at("ANY_SOURCE");
  const void* const in_place_ = reinterpret_cast<void*>(constants_.at("IN_PLACE"));

  const Call<const void*, int, Handle, int, int, Handle, Handle*> isend_ = find("MPI_Isend"),
                                                                  issend_ = find("MPI_Issend");
  const Call<void*, int, Handle, int, int, Handle, Handle*> irecv_ = find("MPI_Irecv");
  const Call<Handle, Handle*> ibarrier_ = find("MPI_Ibarrier");
  const Call<Handle*, int*, Status*> test_ = find("MPI_Test");
  const Call<int, int, Handle, int*, Status*> iprobe_ = find("MPI_Iprobe");
  const Call<Handle*> cancel_ = find("MPI_Cancel");
  const Call<const void*, void*, int, Handle, Handle, Handle> allreduce_ = find("MPI_Allreduce");
  const Call<Handle, Handle*> comm_group_ = find("MPI_Comm_group");
  const Call<Handle, int, const int*, Handle*> group_incl_ = find("MPI_Group_incl");
  const Call<Handle, Handle, int, Handle*> create_group_ = find("MPI_Comm_create_group");
  const Call<Handle*> group_free_ = find("MPI_Group_free");
  const Call<Call<Handle, int, void*, void*, void*, int*>, Call<Handle, int, void*, void*>, int*,
             void*>
      create_keyval_ = find("MPI_Comm_create_keyval");
  const Call<Handle, int, void*> set_attr_ = find("MPI_Comm_set_attr");
  const Call<int, char*, int*> error_string_ = find("MPI_Error_string");
  const Call<> finalize_ = find("MPI_Finalize");
};

}  // namespace

std::unique_ptr<MpiLibrary> MpiLibrary::bind(const Binding& binding,
                                             std::vector<std::string> hosts) {
  if (binding.handle_bytes == sizeof(int)) {
    return std::make_unique<Bound<int>>(binding, std::move(hosts));
  }
  return std::make_unique<Bound<uintptr_t>>(binding, std::move(hosts));
}

}  // namespace shoal
