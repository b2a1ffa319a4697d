#include "transport/virtual_network.h"

#include <pthread.h>

#include <cerrno>
#include <cmath>

#include "error.h"
#include "transport/calendar.h"

namespace shoal {
namespace {

// Streams of random numbers. Those of the links follow.
enum Stream : uint64_t { kWhether, kWho, kLinks };

// The output function of SplitMix64 (Steele et al., 2014).
uint64_t scramble(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Between processes. One that dies holding it leaves nobody waiting.
class SharedMutex {
 public:
  void initialise() {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&mutex_, &attributes);
    pthread_mutexattr_destroy(&attributes);
  }

  void lock() {
    const int error = pthread_mutex_lock(&mutex_);
    if (error == EOWNERDEAD) unlock();  // which makes every later attempt fail too
    if (error != 0) throw Error("a worker died while it was using the emulated network");
  }

  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t mutex_;
};

}  // namespace

struct alignas(kCacheLine) VirtualNetwork::Header {
  double origin;
  SharedMutex calendars;
};

// Only the parts in use take memory.
struct VirtualNetwork::Layout {
  explicit Layout(size_t size)
      : stamps(sizeof(Header) + (2 * size + size * size) * sizeof(Calendar)),
        bytes(stamps + size * size * kStamps * sizeof(double)) {}

  size_t stamps, bytes;
};

std::shared_ptr<SharedFile> VirtualNetwork::create_file(int size, double origin) {
  auto file = std::make_shared<SharedFile>(Layout(size).bytes);
  file->at<Header>(0)->origin = origin;
  file->at<Header>(0)->calendars.initialise();
  return file;
}

VirtualNetwork::VirtualNetwork(std::shared_ptr<SharedFile> file, int rank, std::vector<int> hosts,
                               Slowness slowness, uint64_t seed)
    : file_(std::move(file)),
      rank_(rank),
      hosts_(std::move(hosts)),
      size_(hosts_.size()),
      slowness_(slowness),
      seed_(seed) {
  const Layout layout(size_);
  if (file_->bytes() != layout.bytes) throw Error("this network has another number of ranks");
  header_ = file_->at<Header>(0);
  outgoing_ = file_->at<Calendar>(sizeof(Header));
  incoming_ = outgoing_ + size_;
  lines_ = incoming_ + size_;
  stamps_ = file_->at<double>(layout.stamps);
}

void VirtualNetwork::set_links(std::vector<VirtualLink> links, std::vector<double> bandwidths) {
  const std::lock_guard lock(links_mutex_);
  links_ = std::move(links);
  bandwidths_ = std::move(bandwidths);
}

// The bytes stream through the sender's line, the link and the receiver's line together, so the
// busiest of the three decides.
VirtualNetwork::Passage VirtualNetwork::carry(int from, int to, size_t bytes, double ready,
                                              double past, uint64_t draw) {
  const int source = hosts_.at(from), destination = hosts_.at(to);
  if (source == destination) return {ready, ready};
  const std::scoped_lock own(links_mutex_);
  const VirtualLink& link = links_.at(from == rank_ ? destination : source);
  const double latency =
      link.latency + link.jitter * (2 * uniform(kLinks + from * size_ + to, draw) - 1);
  const std::scoped_lock shared(header_->calendars);
  double left = lines_[source * size_ + destination].book(ready, bytes / link.bandwidth, past);
  if (!link.shared) return {left, left + latency};
  left = std::max(left, outgoing_[source].book(ready, bytes / bandwidths_.at(source), past));
  const double taken =
      incoming_[destination].book(ready + latency, bytes / bandwidths_.at(destination), past);
  return {left, std::max(left + latency, taken)};
}

double VirtualNetwork::lag(double since, double now) const {
  double lag = 0;
  for (uint64_t period = period_of(since); period <= period_of(now); ++period) {
    if (!is_slow(period)) continue;
    const double start = header_->origin + period * slowness_.period;
    const double overlap = std::min(now, start + slowness_.period) - std::max(since, start);
    lag += (slowness_.factor - 1) * std::max(0.0, overlap);
  }
  return lag;
}

double VirtualNetwork::delay(double now) const {
  return is_slow(period_of(now)) ? slowness_.delay : 0;
}

double& VirtualNetwork::stamp(int from, int to, uint64_t number) const {
  return stamps_[(from * size_ + to) * kStamps + number % kStamps];
}

uint64_t VirtualNetwork::period_of(double time) const {
  return static_cast<uint64_t>(std::max(0.0, time - header_->origin) / slowness_.period);
}

bool VirtualNetwork::is_slow(uint64_t period) const {
  const int drawn = static_cast<int>(uniform(kWho, period) * size_);
  return (slowness_.worker == Slowness::kRandom ? drawn : slowness_.worker) == rank_ &&
         uniform(kWhether, period) < slowness_.probability;
}

double VirtualNetwork::uniform(uint64_t stream, uint64_t draw) const {
  return (scramble(scramble(scramble(seed_) ^ stream) ^ draw) >> 11) * 0x1p-53;
}

}  // namespace shoal
