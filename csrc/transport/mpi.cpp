#include "transport/mpi.h"

#include <sched.h>

#include <algorithm>

namespace shoal {
namespace {

// A network needs far more under way than shared memory does, to hide its round trips.
constexpr size_t kStagingBytes = 16 << 20;
constexpr size_t kDepth = 16;
constexpr size_t kLag = 2;
// Each long message costs MPI a handshake. Longer ones than this gain nothing, and leave the cache.
constexpr size_t kSegmentBytes = 512 << 10;
// After this, the network's thread finishes a collective's last sends.
constexpr std::chrono::microseconds kFlush{500};
// How often an idle rank looks for a message from another host.
constexpr std::chrono::milliseconds kIdlePause{10};

}  // namespace

// The cache line before each message's data.
struct alignas(kCacheLine) Mpi::Header {
  Signature signature;
  double weight;
};

// With no cores to its name a rank never spins, and yields between polls.
Region::Settings Mpi::region_settings(int size, double timeout) {
  return {size, 0, timeout, kStagingBytes};
}

Mpi::Mpi(std::shared_ptr<Network> network)
    : SharedMemory(network->region(), network->rank()),
      network_(std::move(network)),
      channels_(network_->channels()),
      received_(size()) {}

Limits Mpi::limits() const {
  Limits limits = SharedMemory::limits();
  limits.segment_bytes = kSegmentBytes;
  limits.depth = kDepth;
  limits.lag = kLag;
  return limits;
}

std::byte* Mpi::reserve(const std::vector<int>& peers, size_t bytes) {
  divide(peers);
  if (far_.empty()) return SharedMemory::reserve(peers, bytes);
  make_room(bytes);
  reserved_ = channels_.take();
  return reserved_.get() + sizeof(Header);
}

void Mpi::send(const std::vector<int>& peers, size_t bytes, double weight) {
  if (far_.empty()) return SharedMemory::send(peers, bytes, weight);
  send_near(reserved_.get() + sizeof(Header), bytes, weight);
  send_far(std::move(reserved_), bytes, weight);
}

// News that the peer has moved on can overtake its message. So once the message is known to have
// been sent, the wait no longer depends on the peer.
Message Mpi::receive(int peer) {
  if (network_->is_near(peer)) {
    const Message message = SharedMemory::receive(peer);
    received_[peer] = message.data;
    return message;
  }
  std::byte* buffer = channels_.peek(peer);
  if (!buffer) {
    const Region::Lane& lane = region().lane(peer, rank());
    const auto arrived = [&] { return (buffer = channels_.peek(peer)) != nullptr; };
    await_peer(peer, signature(), [&] { return arrived() || lane.sent > lane.released; });
    await_surely(arrived);
  }
  const Header& header = *reinterpret_cast<Header*>(buffer);
  check_signature(peer, header.signature);
  return {buffer + sizeof(Header), header.weight, true};
}

void Mpi::release(int peer) {
  if (network_->is_near(peer)) return SharedMemory::release(peer);
  channels_.give_back(take_received(peer));
}

void Mpi::forward(int peer, const std::vector<int>& peers, size_t bytes, double weight) {
  divide(peers);
  if (!far_.empty()) make_room(bytes);
  if (!network_->is_near(peer)) {
    Memory buffer = take_received(peer);
    send_near(buffer.get() + sizeof(Header), bytes, weight);
    return far_.empty() ? channels_.give_back(std::move(buffer))
                        : send_far(std::move(buffer), bytes, weight);
  }
  if (!far_.empty()) {
    Memory buffer = channels_.take();
    std::memcpy(buffer.get() + sizeof(Header), received_[peer], bytes);
    send_far(std::move(buffer), bytes, weight);
  }
  near_.empty() ? SharedMemory::release(peer) : SharedMemory::forward(peer, near_, bytes, weight);
}

void Mpi::flush() {
  if (!channels_.advance()) return;
  for (const Clock::time_point start = Clock::now(); Clock::now() - start < kFlush;) {
    sched_yield();
    if (!channels_.advance()) return;
  }
  network_->wake();
}

std::unique_ptr<Transport> Mpi::for_gpu(const Device&) { return nullptr; }

Transport::OwnSum Mpi::own_sum(const std::vector<int>& members) {
  return [this, members](void* data, size_t count, DType type) {
    network_->library().sum(members, data, count, type);
  };
}

void Mpi::progress() {
  if (!channels_.advance()) network_->library().progress();
}

// Nothing wakes a rank when a message comes from another host.
void Mpi::doze(const std::function<bool()>& ready, Clock::time_point start) {
  const Clock::time_point end = Clock::now() + kNap;
  for (Clock::time_point now; (now = Clock::now()) < end;) {
    progress();
    region().prepare_to_sleep(rank());
    if (ready()) return region().stay_awake(rank());
    region().sleep(rank(), std::chrono::duration<double>(polling_pause(now - start)).count());
  }
}

bool Mpi::has_message(int peer) {
  return network_->is_near(peer) ? SharedMemory::has_message(peer)
                                 : channels_.peek(peer) != nullptr;
}

Nanoseconds Mpi::idle_pause(int peer) const {
  return network_->is_near(peer) ? SharedMemory::idle_pause(peer) : kIdlePause;
}

void Mpi::divide(const std::vector<int>& peers) {
  near_.clear();
  far_.clear();
  for (const int peer : peers) (network_->is_near(peer) ? near_ : far_).push_back(peer);
}

// The limits are those of shared memory, so a sender within them never waits here for ever.
void Mpi::make_room(size_t bytes) {
  if (sizeof(Header) + bytes > Channels::kBufferBytes) {
    throw Error(concat("a message of ", bytes, " bytes is too long to send to another host"));
  }
  channels_.advance();
  while (const auto oldest = channels_.excess(kStagingBytes, Region::kLaneDepth, far_)) {
    const Region::Lane& lane = region().lane(rank(), oldest->peer);
    const auto finished = [&] { return channels_.has_finished(*oldest); };
    await_peer(oldest->peer, oldest->signature,
               [&] { return finished() || lane.released >= oldest->number; });
    await_surely(finished);
  }
}

void Mpi::send_near(const std::byte* data, size_t bytes, double weight) {
  if (near_.empty()) return;
  std::memcpy(SharedMemory::reserve(near_, bytes), data, bytes);
  SharedMemory::send(near_, bytes, weight);
}

void Mpi::send_far(Memory buffer, size_t bytes, double weight) {
  new (buffer.get()) Header{signature(), weight};
  for (const int peer : far_) ++region().lane(rank(), peer).sent;
  channels_.send(std::move(buffer), sizeof(Header) + bytes, far_, signature());
  count_sent(far_, bytes);
}

Memory Mpi::take_received(int peer) {
  ++region().lane(peer, rank()).released;
  return channels_.pop(peer);
}

}  // namespace shoal
