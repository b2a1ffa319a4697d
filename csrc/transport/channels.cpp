#include "transport/channels.h"

#include <algorithm>

namespace shoal {
namespace {

// Receives that wait for a peer once it has sent anything, so that its data lands in place.
constexpr size_t kPosted = 8;
// MPI buffers short messages without limit. Confirming one in so many holds back a sender whose
// receiver is far behind.
constexpr uint64_t kConfirmEvery = 64;

}  // namespace

Memory Channels::take() {
  const std::lock_guard lock(mutex_);
  if (spare_.empty()) return allocate({}, kBufferBytes);
  Memory buffer = std::move(spare_.back());
  spare_.pop_back();
  return buffer;
}

void Channels::give_back(Memory buffer) {
  const std::lock_guard lock(mutex_);
  spare_.push_back(std::move(buffer));
}

void Channels::send(Memory buffer, size_t bytes, const std::vector<int>& peers,
                    const Signature& signature) {
  const std::lock_guard lock(mutex_);
  for (const int peer : peers) {
    const uint64_t number = ++peers_[peer].sent;
    const bool confirmed = number % kConfirmEvery == 0;
    outgoing_.push_back({{peer, number, signature, ++serial_},
                         library_.send(buffer.get(), bytes, peer, MpiLibrary::kData, confirmed),
                         buffer,
                         0});
  }
  outgoing_bytes_ += outgoing_.back().bytes = bytes;
}

bool Channels::advance() {
  const std::lock_guard lock(mutex_);
  while (!outgoing_.empty() && library_.completes(outgoing_.front().request)) {
    Outgoing& done = outgoing_.front();
    ++peers_[done.sending.peer].finished;
    outgoing_bytes_ -= done.bytes;
    if (done.bytes > 0) spare_.push_back(std::move(done.buffer));
    outgoing_.pop_front();
  }
  return !outgoing_.empty();
}

std::optional<Channels::Sending> Channels::excess(size_t most_bytes, size_t most_messages,
                                                  const std::vector<int>& peers) {
  const std::lock_guard lock(mutex_);
  const auto behind = [&](int to) { return peers_[to].sent - peers_[to].finished > most_messages; };
  if (outgoing_bytes_ <= most_bytes && std::none_of(peers.begin(), peers.end(), behind)) return {};
  return outgoing_.front().sending;
}

bool Channels::has_finished(const Sending& sending) {
  advance();
  const std::lock_guard lock(mutex_);
  return serial_ - outgoing_.size() >= sending.serial;
}

std::byte* Channels::peek(int peer) {
  std::deque<Incoming>& incoming = peers_[peer].incoming;
  while (incoming.size() < kPosted) {
    const Memory buffer = take();
    incoming.push_back(
        {library_.receive(buffer.get(), kBufferBytes, peer, MpiLibrary::kData), buffer});
  }
  return library_.completes(incoming.front().request) ? incoming.front().buffer.get() : nullptr;
}

Memory Channels::pop(int peer) {
  Memory buffer = std::move(peers_[peer].incoming.front().buffer);
  peers_[peer].incoming.pop_front();
  return buffer;
}

void Channels::close() {
  for (Peer& peer : peers_) {
    for (Incoming& incoming : peer.incoming) library_.cancel(incoming.request);
  }
}

}  // namespace shoal
