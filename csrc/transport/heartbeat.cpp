#include "transport/heartbeat.h"

#include <algorithm>
#include <cstdio>

namespace shoal {
namespace {

constexpr double kIntervalSeconds = 0.2;

template <class T>
void put(std::byte*& place, const T& value) {
  std::memcpy(place, &value, sizeof value);
  place += sizeof value;
}

template <class T>
T get(const std::byte*& place) {
  T value;
  std::memcpy(&value, place, sizeof value);
  place += sizeof value;
  return value;
}

std::string describe(const Heartbeat::Host& host) {
  std::string ranks;
  for (const int rank : host.ranks) ranks += concat(ranks.empty() ? "" : ", ", rank);
  return concat("host ", host.name, host.ranks.size() > 1 ? " (ranks " : " (rank ", ranks, ")");
}

}  // namespace

// A message is a header, then for each of the sender's ranks its status and its counts with each of
// the receiver's ranks, and then the reason for a failure.
struct Heartbeat::Header {
  uint32_t host;
  Health health;
};

struct Heartbeat::Counts {
  uint64_t sent, released;
};

Heartbeat::Heartbeat(MpiLibrary& library, Region& region, std::vector<Host> hosts, size_t own,
                     double timeout)
    : library_(library),
      region_(region),
      hosts_(std::move(hosts)),
      own_(own),
      timeout_(timeout),
      contacts_(hosts_.size()) {
  for (size_t host = 0; host < hosts_.size(); ++host) {
    contacts_[host].message.resize(message_bytes(hosts_[own], hosts_[host]));
    incoming_.resize(std::max(incoming_.size(), message_bytes(hosts_[host], hosts_[own])));
  }
  listen();
}

void Heartbeat::beat(double seconds) {
  const Health health = region_.is_doomed() ? Health::kDoomed
                        : region_.failure() ? Health::kFailed
                                            : Health::kWell;
  told_of_doom_ = true;
  for (size_t host = 0; host < hosts_.size(); ++host) {
    if (host == own_) continue;
    Contact& contact = contacts_[host];
    contact.since_sent += seconds;
    contact.since_heard += seconds;
    const bool due = contact.since_sent >= kIntervalSeconds || contact.told != health;
    const bool taken = library_.completes(contact.sending);
    told_of_doom_ &= taken && contact.told == Health::kDoomed;
    if (taken && due && !silent_) tell(host, health);
  }
  for (; library_.completes(listening_); listen()) hear();
  check_silence();
}

bool Heartbeat::falls_silent() {
  silent_ = true;
  return std::none_of(contacts_.begin(), contacts_.end(),
                      [](const Contact& contact) { return contact.sending.pending; });
}

void Heartbeat::close() { library_.cancel(listening_); }

size_t Heartbeat::message_bytes(const Host& from, const Host& to) const {
  return sizeof(Header) + Region::kReasonBytes +
         from.ranks.size() * (sizeof(Region::Status) + to.ranks.size() * sizeof(Counts));
}

// A status is read before its counts and written after them. So whoever sees that a peer has moved
// on also sees how many messages it sent first.
void Heartbeat::tell(size_t host, Health health) {
  Contact& contact = contacts_[host];
  std::byte* place = contact.message.data();
  put(place, Header{static_cast<uint32_t>(own_), health});
  for (const int rank : hosts_[own_].ranks) {
    const Region::Status status = region_.status(rank);
    for (const int peer : hosts_[host].ranks) {
      put(place, Counts{region_.lane(rank, peer).sent, region_.lane(peer, rank).released});
    }
    put(place, status);
  }
  if (health != Health::kWell) {
    const auto failure = region_.failure();
    place += 1 + std::snprintf(reinterpret_cast<char*>(place), Region::kReasonBytes, "%s",
                               failure ? failure->reason.c_str() : "the job has failed");
  }
  contact.sending = library_.send(contact.message.data(), place - contact.message.data(),
                                  hosts_[host].ranks[0], MpiLibrary::kHeartbeat, true);
  contact.since_sent = 0;
  contact.told = health;
}

void Heartbeat::hear() {
  const std::byte* place = incoming_.data();
  const auto [host, health] = get<Header>(place);
  contacts_.at(host).since_heard = 0;
  if (health != Health::kWell) {  // first, because it is the cause of what the statuses show
    const std::string reason = reinterpret_cast<const char*>(
        incoming_.data() + message_bytes(hosts_[host], hosts_[own_]) - Region::kReasonBytes);
    health == Health::kDoomed ? region_.doom(reason) : region_.fail({reason, -1});
  }
  for (const int peer : hosts_[host].ranks) {
    for (const int rank : hosts_[own_].ranks) {
      const Counts counts = get<Counts>(place);
      region_.lane(peer, rank).sent = counts.sent;
      region_.lane(rank, peer).released = counts.released;
    }
    region_.set_status(peer, get<Region::Status>(place));
  }
}

void Heartbeat::listen() {
  listening_ = library_.receive(incoming_.data(), incoming_.size(), MpiLibrary::kAnyone,
                                MpiLibrary::kHeartbeat);
}

void Heartbeat::check_silence() {
  const auto overdue = [&](const Contact& contact) { return contact.since_heard >= timeout_; };
  if (std::none_of(contacts_.begin(), contacts_.end(), overdue)) return;
  std::string silent;
  for (size_t host = 0; host < hosts_.size(); ++host) {
    if (contacts_[host].since_heard < timeout_ / 2) continue;
    silent += concat(silent.empty() ? "" : " or ", describe(hosts_[host]));
  }
  region_.doom(concat("host ", hosts_[own_].name, " has heard nothing from ", silent, " for ",
                      timeout_, " s: that host has stopped, or the link is cut. If such pauses ",
                      "are normal, raise SHOAL_HOST_TIMEOUT."));
}

}  // namespace shoal
