#include <pybind11/stl.h>

#include <cstdio>

#include "collectives/group.h"
#include "python/bindings.h"
#include "transport/mpi.h"

namespace shoal {
namespace {

// Ends the process unless it is cancelled in time. MPI_Init has no time limit, and holds the GIL.
class Watchdog {
 public:
  Watchdog(double seconds, std::string message) {
    std::thread([=, cancelled = cancelled_.get_future()] {
      const std::chrono::duration<double> limit(std::min(seconds, 1e9));
      if (cancelled.wait_for(limit) == std::future_status::ready) return;
      std::fprintf(stderr, "shoal: %s\n", message.c_str());
      _exit(1);
    }).detach();
  }

  void cancel() { cancelled_.set_value(); }

 private:
  std::promise<void> cancelled_;
};

}  // namespace

void bind_network(pybind11::module_& module) {
  pybind11::class_<Watchdog>(module, "Watchdog")
      .def(pybind11::init<double, std::string>())
      .def("cancel", &Watchdog::cancel);

  pybind11::class_<Network, std::shared_ptr<Network>>(module, "Network")
      .def(pybind11::init([](const std::string& path, size_t handle_bytes,
                             const std::map<std::string, int64_t>& constants,
                             std::shared_ptr<Region> region, int rank,
                             const std::vector<std::string>& hosts, double host_timeout) {
        auto network =
            std::make_shared<Network>(MpiLibrary::bind({path, handle_bytes, constants}, hosts),
                                      std::move(region), rank, hosts, host_timeout);
        Network::leave_at_exit(network);
        return network;
      }))
      .def_static("create_region",
                  [](int size, double timeout) {
                    return std::make_shared<Region>(Mpi::region_settings(size, timeout));
                  })
      .def("create_group",
           [](std::shared_ptr<Network> network, uint32_t id) {
             auto group = std::make_shared<Group>(id, std::make_unique<Mpi>(std::move(network)));
             Group::registry().add(id, group);
             return group;
           })
      .def("give_up", &Network::give_up);
}

}  // namespace shoal
