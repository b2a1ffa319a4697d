#include <pybind11/stl.h>

#include "collectives/bypass.h"
#include "collectives/through_host.h"
#include "python/arrays.h"
#include "python/bindings.h"
#include "python/interruptible.h"

namespace shoal {
namespace {

pybind11::list offer_arrays(Bypass& bypass, const pybind11::list& arrays, std::string_view op,
                            double weight) {
  ArrayCall call{{Kind::kAllReduce, parse_reduce_op(op), 0, weight, 0, {}}, {}};
  pybind11::list results;
  for (const pybind11::handle array : arrays) results.append(call.add(array, pybind11::none()));
  interruptible([&](const Cancelled& cancelled) {
    through_host(call.collective, bypass.mirror,
                 [&](const Collective& values) { return bypass.offer(values, cancelled); });
  });
  return results;
}

}  // namespace

void bind_bypass(pybind11::module_& module) {
  pybind11::class_<Bypass, std::shared_ptr<Bypass>>(module, "Bypass")
      .def(pybind11::init([](uint32_t id, std::shared_ptr<Group> group, double patience,
                             double min_wait, size_t backlog, bool catches_up, bool switched) {
        auto bypass = std::make_shared<Bypass>(
            std::move(group), Ledger::Settings{patience, min_wait, backlog, catches_up}, switched);
        Bypass::registry().add(id, bypass);
        return bypass;
      }))
      .def_static("set_switch", Bypass::set_switch)
      .def("offer", offer_arrays)
      .def("restart", &Bypass::restart)
      .def("skip", &Bypass::skip)
      .def("is_needed",
           [](Bypass& bypass) {
             bool needed;
             interruptible(
                 [&](const Cancelled& cancelled) { needed = bypass.is_needed(cancelled); });
             return needed;
           })
      .def("sit_out",
           [](Bypass& bypass, uint64_t rounds) {
             bool is_behind;
             interruptible([&](const Cancelled& cancelled) {
               is_behind = bypass.sit_out(rounds, cancelled);
             });
             return is_behind;
           })
      .def("stop_epoch", &Bypass::stop_epoch)
      .def_property_readonly("is_stopped", &Bypass::is_stopped)
      .def_property_readonly("rounds", &Bypass::rounds)
      .def_property_readonly("dropped", &Bypass::dropped)
      .def_property_readonly("unused_calls", &Bypass::unused_calls)
      .def_property_readonly("absences", [](const Bypass& bypass) {
        std::map<uint64_t, std::vector<int>> absences;
        for (const auto& [round, ranks] : bypass.absences()) absences[round] = ranks;
        return absences;
      });
}

}  // namespace shoal
