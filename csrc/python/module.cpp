// shoal._native. Its types are declared in core/shoal/_native.pyi.
#include <pybind11/stl.h>

#include <list>

#include "collectives/group.h"
#include "collectives/store.h"
#include "cuda/runtime.h"
#include "python/arrays.h"
#include "python/bindings.h"
#include "python/interruptible.h"
#include "python/kernels.h"
#include "transport/network.h"
#include "transport/shared_memory.h"

namespace py = pybind11;
using namespace py::literals;

namespace shoal {
namespace {

// `x` is an array or a list of arrays, and `out` is the same or None. Returns the results.
py::object prepare(ArrayCall& call, const Group& group, py::handle x, py::handle out) {
  if (call.collective.has_blocks()) call.collective.size = group.size();
  if (!py::isinstance<py::list>(x)) return call.add(x, out);
  const auto inputs = x.cast<py::list>();
  if (!out.is_none() && (!py::isinstance<py::list>(out) || py::len(out) != inputs.size())) {
    throw Error(concat("out must be a list of ", inputs.size(), " arrays, like the input"));
  }
  py::list results;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const py::object output = out.is_none() ? py::object(py::none()) : out[py::int_(i)];
    results.append(call.add(inputs[i], output));
  }
  if (!out.is_none()) require_separate(call.collective, "an array in out");
  return std::move(results);
}

using WireName = std::optional<std::string_view>;

ArrayCall make_call(std::string_view kind, std::string_view op, int root,
                    const std::vector<double>& numbers, WireName wire) {
  ArrayCall call{{parse_kind(kind),
                  parse_reduce_op(op),
                  root,
                  1,
                  0,
                  {},
                  wire ? parse_wire(*wire) : Wire::kUnchanged},
                 {}};
  call.collective.set_numbers(numbers.data(), numbers.size());
  return call;
}

py::object run_call(Group& group, ArrayCall call, py::handle x, py::handle out) {
  py::object results = prepare(call, group, x, out);
  interruptible([&](const Cancelled& cancelled) { group.run(call.collective, cancelled); });
  return results;
}

py::object run(Group& group, std::string_view kind, py::handle x, py::handle out,
               std::string_view op, int root, const std::vector<double>& numbers, WireName wire) {
  return run_call(group, make_call(kind, op, root, numbers, wire), x, out);
}

// The commonest call, with few arguments: converting them is much of a small all-reduce's time.
py::object all_reduce(Group& group, py::handle x, py::handle out, std::string_view op,
                      double weight) {
  return run_call(group, {{Kind::kAllReduce, parse_reduce_op(op), 0, weight, 0, {}}, {}}, x, out);
}

void barrier(Group& group) {
  interruptible([&](const Cancelled& cancelled) { group.run({}, cancelled); });
}

class Pending {
 public:
  Pending(std::shared_ptr<Group> group, std::string_view kind, py::handle x, py::handle out,
          std::string_view op, int root, const std::vector<double>& numbers, WireName wire)
      : work_(new Work{std::move(group), make_call(kind, op, root, numbers, wire), {}, {}}) {
    work_->results = prepare(work_->call, *work_->group, x, out);
    work_->done = work_->group->start(work_->call.collective);
    running().remove_if([](const auto& work) { return work->finishes_within(0); });
    running().push_back(work_);
  }

  py::object wait() {
    interruptible([&](const Cancelled& cancelled) {
      Group& group = *work_->group;
      while (!work_->finishes_within(50)) {
        if (cancelled()) group.interrupt();
      }
      work_->done.get();
    });
    running().remove(work_);
    return work_->results;
  }

 private:
  struct Work {
    bool finishes_within(int milliseconds) const {
      return done.wait_for(std::chrono::milliseconds(milliseconds)) == std::future_status::ready;
    }

    std::shared_ptr<Group> group;
    ArrayCall call;
    py::object results;
    std::shared_future<double> done;
  };

  // The arrays must outlive the collective, and dropping a Pending must not wait for it, not even
  // when Python exits. So this list is never destroyed.
  static std::list<std::shared_ptr<Work>>& running() {
    static auto& list = *new std::list<std::shared_ptr<Work>>;
    return list;
  }

  std::shared_ptr<Work> work_;
};

template <class T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

Form to_form(py::handle object) {
  return parse<Form>(kFormNames, field<std::string>(object, "form"), "form");
}

Plan to_plan(py::handle object) {
  Plan plan{field<size_t>(object, "chunks"),
            field<size_t>(object, "scratch_slots"),
            field<size_t>(object, "most_messages"),
            field<size_t>(object, "most_to_one_peer"),
            {},
            field<double>(object, "divisor")};
  for (py::handle stage : object.attr("stages")) {
    std::vector<Action>& actions = plan.stages.emplace_back();
    for (py::handle action : stage) {
      std::vector<Source> sources;
      for (py::handle source : action.attr("sources")) {
        sources.push_back({parse<Place>(kPlaceNames, field<std::string>(source, "place"), "place"),
                           field<int>(source, "number"), to_form(source),
                           field<double>(source, "share")});
      }
      actions.push_back({field<size_t>(action, "chunk"), std::move(sources), to_form(action),
                         field<bool>(action, "to_output"), field<int>(action, "to_scratch"),
                         field<std::vector<int>>(action, "receivers")});
    }
  }
  return plan;
}

// `object` is a list of plans, or the reason why there are none.
Gossip to_gossip(py::handle object) {
  if (py::isinstance<py::str>(object)) return {{}, object.cast<std::string>()};
  Gossip gossip;
  for (py::handle plan : object) gossip.phases.push_back(to_plan(plan));
  return gossip;
}

void set_topology(Group& group, uint64_t fingerprint, const py::dict& routes, py::handle mix,
                  py::handle push, const std::string& nccl, bool native) {
  Topology topology{fingerprint, {}, to_gossip(mix), to_gossip(push), nccl, native};
  for (const auto& [least_bytes, plans] : routes) {
    Route& route = topology.routes[least_bytes.cast<size_t>()];
    route.all_reduce = to_plan(plans.attr("all_reduce"));
    if (!plans.attr("all_gather").is_none()) route.all_gather = to_plan(plans.attr("all_gather"));
    for (const auto& [root, plan] : field<py::dict>(plans, "broadcasts")) {
      route.broadcasts[root.cast<int>()] = to_plan(plan);
    }
  }
  interruptible(
      [&](const Cancelled& cancelled) { group.set_topology(std::move(topology), cancelled); });
}

double seconds(Nanoseconds time) { return std::chrono::duration<double>(time).count(); }

}  // namespace

PYBIND11_MODULE(_native, module) {
  const py::object errors = py::module_::import("shoal.errors");
  static const py::handle error_type = py::object(errors.attr("CollectiveError")).release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      py::set_error(error_type, error.what());
    }
  });

  module.attr("tensorflow_version") = SHOAL_TENSORFLOW_VERSION;
  module.attr("cache_line") = kCacheLine;
  module.attr("max_workers") = Region::kMaxSize;
  module.def("instruction_set", [] { return kernels().instruction_set; });
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* table : available_kernels()) names.push_back(table->instruction_set);
    return names;
  });
  module.def("blend", blend_arrays);
  module.def("dot", dot_arrays);
  module.def("cast", cast_arrays);
  module.def("cuda_build", cuda::build);
  module.def("gpu_names", cuda::device_names);

  py::class_<Region, std::shared_ptr<Region>>(module, "Region")
      .def(py::init([](int size, int cores, double timeout) {
             return std::make_shared<Region>(Region::Settings{size, cores, timeout});
           }),
           "size"_a, "cores"_a, "timeout"_a)
      .def_static("open", [](const std::string& path) { return std::make_shared<Region>(path); })
      .def_property_readonly("path", &Region::path)
      .def("pid", &Region::pid)
      .def("mark_exited", &Region::mark_exited)
      .def("fail", [](Region& region, const std::string& reason) { region.fail({reason, -1}); })
      .def("failure", [](const Region& region) -> py::object {
        const auto failure = region.failure();
        if (!failure) return py::none();
        return py::make_tuple(failure->reason, failure->exited_rank);
      });

  py::class_<Group, std::shared_ptr<Group>>(module, "Group")
      .def(py::init([](uint32_t id, std::shared_ptr<Region> region, int rank) {
        auto group =
            std::make_shared<Group>(id, std::make_unique<SharedMemory>(std::move(region), rank));
        Group::registry().add(id, group);
        return group;
      }))
      .def("subgroup",
           [](const Group& other, uint32_t id, std::vector<int> members) {
             const py::gil_scoped_release released;
             auto group = std::make_shared<Group>(id, other, std::move(members));
             Group::registry().add(id, group);
             return group;
           })
      .def("set_members",
           [](Group& group, const std::vector<int>& members) {
             interruptible(
                 [&](const Cancelled& cancelled) { group.set_members(members, cancelled); });
           })
      .def("idle",
           [](Group& group, int peer) {
             bool called = false;
             interruptible(
                 [&](const Cancelled& cancelled) { called = group.idle(peer, cancelled); });
             return called;
           })
      .def_property_readonly("members", &Group::members)
      .def_property_readonly("id", &Group::id)
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("bytes_sent", [](const Group& group) { return group.sent().bytes; })
      .def_property_readonly("bytes_sent_to",
                             [](const Group& group) {
                               std::vector<uint64_t> bytes;
                               for (int peer = 0; peer < group.size(); ++peer)
                                 bytes.push_back(group.bytes_sent_to(peer));
                               return bytes;
                             })
      .def_property_readonly("messages_sent",
                             [](const Group& group) { return group.sent().messages; })
      .def_property_readonly("seconds_waiting",
                             [](const Group& group) { return seconds(group.sent().waiting); })
      .def_property_readonly(
          "seconds_transferring",
          [](const Group& group) { return seconds(group.meter()->transferring()); })
      .def("set_timeline", [](Group& group, int file) { return group.meter()->set_timeline(file); })
      .def("set_topology", set_topology)
      .def("stretch",
           [](Group& group) {
             interruptible(
                 [&](const Cancelled& cancelled) { group.emulated()->stretch(cancelled); });
           })
      .def("emulate",
           [](Group& group, std::shared_ptr<VirtualNetwork> network) {
             interruptible([&](const Cancelled& cancelled) { group.emulate(network, cancelled); });
           })
      .def("all_reduce", all_reduce)
      .def("barrier", barrier)
      .def("run", run);

  bind_network(module);

  py::class_<SharedFile, std::shared_ptr<SharedFile>>(module, "SharedFile")
      .def(py::init<std::string>())
      .def_property_readonly("path", &SharedFile::path);

  bind_virtual_network(module);
  bind_bypass(module);

  py::class_<Store, std::shared_ptr<Store>>(module, "Store")
      .def(py::init([](uint32_t id, std::shared_ptr<SharedFile> file, const Group& group,
                       size_t bytes, std::shared_ptr<Network> network,
                       std::vector<Store::Address> addresses) {
        auto store =
            std::make_shared<Store>(std::move(file), group.rank(), group.size(), bytes,
                                    group.meter(), std::move(network), std::move(addresses));
        store->emulate_with(group.emulated(), group.members());
        Store::registry().add(id, store);
        return store;
      }))
      .def_static("create_file", Store::create_file);

  py::class_<Pending>(module, "Pending")
      .def(py::init<std::shared_ptr<Group>, std::string_view, py::handle, py::handle,
                    std::string_view, int, const std::vector<double>&, WireName>())
      .def("wait", &Pending::wait);
}

}  // namespace shoal
