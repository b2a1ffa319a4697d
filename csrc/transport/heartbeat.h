// Keeps every host's region informed of the others. The lowest rank of each host tells the other
// hosts what its ranks are doing, and writes what it hears into its own region. So a rank checks on
// a distant peer exactly as on a neighbour, only with older news.
#pragma once

#include "transport/mpi_library.h"
#include "transport/region.h"

namespace shoal {

class Heartbeat {
 public:
  struct Host {
    std::string name;
    std::vector<int> ranks;
  };

  // A host that is silent for `timeout` seconds dooms the job.
  Heartbeat(MpiLibrary& library, Region& region, std::vector<Host> hosts, size_t own,
            double timeout);

  // `seconds` have passed since the last call.
  void beat(double seconds);
  // Sends no more. True once every host has taken what was sent.
  bool falls_silent();
  bool has_told_of_doom() const { return told_of_doom_; }
  void close();

 private:
  enum class Health : uint32_t { kWell, kFailed, kDoomed };
  struct Header;
  struct Counts;

  struct Contact {
    std::vector<std::byte> message;
    MpiLibrary::Request sending;
    Health told = Health::kWell;
    double since_sent = 0, since_heard = 0;
  };

  size_t message_bytes(const Host& from, const Host& to) const;
  void tell(size_t host, Health health);
  void hear();
  void listen();
  void check_silence();

  MpiLibrary& library_;
  Region& region_;
  const std::vector<Host> hosts_;
  const size_t own_;
  const double timeout_;
  std::vector<Contact> contacts_;  // by host
  std::vector<std::byte> incoming_;
  MpiLibrary::Request listening_;
  bool silent_ = false, told_of_doom_ = false;
};

}  // namespace shoal
