#include <pybind11/stl.h>

#include "python/bindings.h"
#include "transport/virtual_network.h"

namespace shoal {

void bind_virtual_network(pybind11::module_& module) {
  using LinkValues = std::tuple<double, double, double, bool>;
  pybind11::class_<VirtualNetwork, std::shared_ptr<VirtualNetwork>>(module, "VirtualNetwork")
      .def(pybind11::init([](std::shared_ptr<SharedFile> file, int rank, std::vector<int> hosts,
                             int worker, double factor, double delay, double period,
                             double probability, uint64_t seed) {
        return std::make_shared<VirtualNetwork>(
            std::move(file), rank, std::move(hosts),
            Slowness{worker, factor, delay, period, probability}, seed);
      }))
      .def_static("create_file", VirtualNetwork::create_file)
      .def("set_links",
           [](VirtualNetwork& network, const std::vector<LinkValues>& values,
              std::vector<double> bandwidths) {
             std::vector<VirtualLink> links;
             for (const auto& [latency, jitter, bandwidth, shared] : values) {
               links.push_back({latency, jitter, bandwidth, shared});
             }
             network.set_links(std::move(links), std::move(bandwidths));
           })
      .def("carry",
           [](VirtualNetwork& network, int from, int to, size_t bytes, double ready, double past,
              uint64_t draw) { return network.carry(from, to, bytes, ready, past, draw).arrived; })
      .def("lag", &VirtualNetwork::lag);
}

}  // namespace shoal
