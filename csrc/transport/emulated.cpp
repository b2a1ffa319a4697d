#include "transport/emulated.h"

#include <algorithm>
#include <thread>

namespace shoal {
namespace {

constexpr double kNapSeconds = 0.05;
// A sleeper wakes up to about this late, which is longer than a local network's latency.
constexpr double kWakingSeconds = 200e-6;

}  // namespace

void Emulated::set_network(std::shared_ptr<VirtualNetwork> network) {
  if (limits().messages_per_peer >= VirtualNetwork::kStamps) {
    throw Error("this transport holds too many messages to be emulated");
  }
  sent_.assign(size(), 0);
  received_.assign(size(), 0);
  passes_ = fetches_ = 0;
  computing_since_ = now();
  std::atomic_store(&network_, std::move(network));
}

void Emulated::stretch(const Cancelled& cancelled) {
  const auto network = std::atomic_load(&network_);
  if (!network) return;
  const double time = now();
  sleep_until(time + network->lag(computing_since_, time), cancelled);
}

void Emulated::dawdle(const Cancelled& cancelled) {
  const auto network = std::atomic_load(&network_);
  if (!network) return;
  const double time = now();
  sleep_until(time + network->lag(computing_since_, time) + network->delay(time), cancelled);
}

double Emulated::ask(int peer, size_t bytes, const Cancelled& cancelled) {
  const auto network = std::atomic_load(&network_);
  if (!network) return 0;
  const uint64_t draw = ~fetches_++;
  const double start = now();
  const double asked = network->carry(rank(), peer, 0, start, start, draw).arrived;
  const double answered = network->carry(peer, rank(), bytes, asked, start, draw).arrived;
  sleep_until(asked, cancelled);
  return answered;
}

void Emulated::begin(const Signature& signature, const Cancelled& cancelled) {
  dawdle(cancelled);
  base_.begin(signature, cancelled);
  cancelled_ = &cancelled;
  start_pass();
}

void Emulated::turn_to(size_t segment) {
  if (segment >= clocks_.size()) clocks_.resize(segment + 1, start_);
  segment_ = segment;
}

void Emulated::send(const std::vector<int>& peers, size_t bytes, double weight) {
  stamp(peers, bytes);
  base_.send(peers, bytes, weight);
}

Message Emulated::receive(int peer) {
  const Message message = base_.receive(peer);
  const double arrived = network_->stamp(peer, rank(), received_[peer]);
  clocks_[segment_] = std::max(clocks_[segment_], arrived);
  end_ = std::max(end_, arrived);
  return message;
}

void Emulated::release(int peer) {
  ++received_[peer];
  base_.release(peer);
}

void Emulated::forward(int peer, const std::vector<int>& peers, size_t bytes, double weight) {
  ++received_[peer];
  stamp(peers, bytes);
  base_.forward(peer, peers, bytes, weight);
}

void Emulated::flush() {
  base_.flush();
  sleep_until(end_, *cancelled_);
  start_pass();
}

void Emulated::start_pass() {
  ++passes_;
  start_ = end_ = now();
  clocks_.clear();
  turn_to(0);
}

void Emulated::stamp(const std::vector<int>& peers, size_t bytes) {
  for (const int peer : peers) {
    const auto [left, arrived] =
        network_->carry(rank(), peer, bytes, clocks_[segment_], start_, passes_);
    network_->stamp(rank(), peer, sent_[peer]++) = arrived;
    end_ = std::max(end_, left);
  }
}

void Emulated::sleep_until(double time, const Cancelled& cancelled) {
  for (double left; (left = time - now()) > 0;) {
    if (left <= kWakingSeconds) {
      std::this_thread::yield();
      continue;
    }
    std::this_thread::sleep_for(Seconds(std::min(left - kWakingSeconds, kNapSeconds)));
    if (left <= kNapSeconds + kWakingSeconds) continue;
    if (cancelled && cancelled()) {
      abort(concat("rank ", rank(), " was interrupted while it waited for the emulated network"));
    }
    base_.check_group();
  }
  computing_since_ = now();
}

}  // namespace shoal
