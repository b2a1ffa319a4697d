#include "collectives/store.h"

#include <algorithm>

namespace shoal {
namespace {

constexpr size_t kMemberBytes = kCacheLine;

size_t length(const Buffer& buffer) { return buffer.count * size_of(buffer.dtype); }

// A line for the version's number comes before each slot's data.
size_t slot_bytes(size_t bytes) { return kCacheLine + bytes; }

size_t file_bytes(int size, size_t bytes) {
  return size * (kMemberBytes + (size + 1) * slot_bytes(bytes));
}

}  // namespace

// Slots are numbered from 1 across all ranks, and 0 is none.
struct alignas(kMemberBytes) Store::Member {
  std::atomic<int> latest;
  std::atomic<int> pinned;
  std::atomic<uint64_t> contents;
};

std::shared_ptr<SharedFile> Store::create_file(int size, size_t bytes) {
  return std::make_shared<SharedFile>(file_bytes(size, bytes));
}

Store::Store(std::shared_ptr<SharedFile> file, int rank, int size, size_t bytes,
             std::shared_ptr<Meter> meter)
    : file_(std::move(file)), rank_(rank), size_(size), bytes_(bytes), meter_(std::move(meter)) {
  if (file_->bytes() != file_bytes(size, bytes)) {
    throw Error(concat("rank ", rank, " and rank 0 publish models of different sizes"));
  }
}

Registry<Store>& Store::registry() {
  static Registry<Store> stores;
  return stores;
}

void Store::publish(const Collective& values, int64_t version) {
  const Clock::time_point start = Clock::now();
  const size_t payload = checked_payload(values);
  std::vector<int> busy = {member(rank_).latest};
  for (int rank = 0; rank < size_; ++rank) busy.push_back(member(rank).pinned);
  int number = rank_ * (size_ + 1) + 1;
  while (std::find(busy.begin(), busy.end(), number) != busy.end()) ++number;
  std::byte* place = slot(number);
  for (const Buffer& buffer : values.buffers) {
    if (buffer.count > 0) std::memcpy(place, buffer.input, length(buffer));
    place += round_up(length(buffer), kCacheLine);
  }
  member(rank_).contents = values.contents;
  version_in(number) = version;
  member(rank_).latest = number;
  meter_->add({Meter::kStore, "publish", version, start, {}, payload, false});
}

int64_t Store::fetch(const Collective& values, int64_t peer, double a, double b) {
  const Clock::time_point start = Clock::now();
  const size_t payload = checked_payload(values);
  if (peer < 0 || peer >= size_) {
    throw Error(concat("cannot fetch from rank ", peer, ": the ranks are 0 to ", size_ - 1));
  }
  if (member(peer).latest == 0) {
    throw Error(
        concat("rank ", peer, " has published nothing: publish in the algorithm's start()"));
  }
  if (member(peer).contents != values.contents) {
    throw Error(concat("ranks ", rank_, " and ", peer, " have weights of other shapes or types"));
  }
  const bool copy = a == 0 && b == 1;
  for (const Buffer& buffer : values.buffers) {
    if (!copy) numeric_index(buffer.dtype);  // refuse before pinning
  }
  const auto queue = Queue::open({});
  // A slot that is still the latest after the pin is one that the writer will leave alone.
  int number;
  do {
    number = member(peer).latest;
    member(rank_).pinned = number;
  } while (member(peer).latest != number);
  const std::byte* place = slot(number);
  for (const Buffer& buffer : values.buffers) {
    if (!copy) {
      queue->blend(buffer.dtype, buffer.output, a, buffer.input, b, place, buffer.count);
    } else if (buffer.count > 0) {
      std::memcpy(buffer.output, place, length(buffer));
    }
    place += round_up(length(buffer), kCacheLine);
  }
  const int64_t version = version_in(number);
  member(rank_).pinned = 0;
  const Traffic traffic = peer == rank_ ? Traffic{} : Traffic{payload, 1, {}};
  meter_->add({Meter::kStore, "fetch", version, start, traffic, payload, false});
  return version;
}

Store::Member& Store::member(int rank) const { return file_->at<Member>(0)[rank]; }

std::byte* Store::slot(int number) const {
  return file_->at<std::byte>(size_ * kMemberBytes + (number - 1) * slot_bytes(bytes_) +
                              kCacheLine);
}

int64_t& Store::version_in(int number) const {
  return *reinterpret_cast<int64_t*>(slot(number) - kCacheLine);
}

// The bytes of the values, which must be those that this store was made for.
size_t Store::checked_payload(const Collective& values) const {
  size_t payload = 0, bytes = 0;
  for (const Buffer& buffer : values.buffers) {
    payload += length(buffer);
    bytes += round_up(length(buffer), kCacheLine);
  }
  if (bytes != bytes_) throw Error(concat("this store holds ", bytes_, " bytes, not ", bytes));
  return payload;
}

}  // namespace shoal
