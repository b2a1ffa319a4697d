#include "collectives/store.h"

#include <algorithm>

#include "transport/network.h"

namespace shoal {
namespace {

// Slots are numbered from 1 across the ranks of a host. Slot 0 stays empty.
struct alignas(kCacheLine) Member {
  std::atomic<int> latest;
  std::atomic<int> pinned;
};

// The line before a slot's data.
struct alignas(kCacheLine) Label {
  int64_t version;
  uint64_t contents;
  bool written;
};

size_t file_bytes(size_t writers, size_t size, size_t bytes) {
  return size * sizeof(Member) + (1 + writers * (size + 1)) * (sizeof(Label) + bytes);
}

}  // namespace

// One writer's use of its host's file.
class Store::Slots {
 public:
  // `place` is the writer's among those of its host. `distant` bounds the other hosts' processes.
  Slots(std::shared_ptr<SharedFile> file, int rank, int place, int size, size_t bytes, int distant)
      : file_(std::move(file)),
        rank_(rank),
        first_(place * (size + 1) + 1),
        size_(size),
        bytes_(bytes),
        distant_pins_(distant) {}

  template <class Fill>
  void write(const Fill& fill) {
    std::vector<int> busy = {member(rank_).latest};
    for (int rank = 0; rank < size_; ++rank) busy.push_back(member(rank).pinned);
    busy.insert(busy.end(), distant_pins_.begin(), distant_pins_.end());
    int number = first_;
    while (std::find(busy.begin(), busy.end(), number) != busy.end()) ++number;
    fill(slot(number));
    member(rank_).latest = number;
  }

  // Both give a slot that stays as it is while they are held.
  Memory read(int peer) { return pin(member(rank_).pinned, peer); }
  Memory lend(int process) { return pin(distant_pins_.at(process), rank_); }

 private:
  // A slot that is still the latest after the pin is one that the writer will leave alone.
  Memory pin(std::atomic<int>& pinned, int writer) {
    int number;
    do {
      pinned = number = member(writer).latest;
    } while (member(writer).latest != number);
    return Memory(slot(number), [&pinned](std::byte*) { pinned = 0; });
  }

  Member& member(int rank) const { return file_->at<Member>(0)[rank]; }

  std::byte* slot(int number) const {
    return file_->at<std::byte>(size_ * sizeof(Member) + number * (sizeof(Label) + bytes_));
  }

  const std::shared_ptr<SharedFile> file_;
  const int rank_, first_, size_;
  const size_t bytes_;
  std::vector<std::atomic<int>> distant_pins_;  // by process
};

std::shared_ptr<SharedFile> Store::create_file(int writers, int size, size_t bytes) {
  return std::make_shared<SharedFile>(file_bytes(writers, size, bytes));
}

Store::Store(std::shared_ptr<SharedFile> file, int rank, int size, size_t bytes,
             std::shared_ptr<Meter> meter, std::shared_ptr<Network> network,
             std::vector<Address> addresses)
    : rank_(rank),
      size_(size),
      bytes_(bytes),
      meter_(std::move(meter)),
      network_(std::move(network)),
      addresses_(std::move(addresses)) {
  int writers = 0, place = 0;
  for (int other = 0; other < size; ++other) {
    writers += is_near(other);
    place += is_near(other) && other < rank;
  }
  if (file->bytes() != file_bytes(writers, size, bytes)) {
    throw Error(concat("rank ", rank, " has opened the file of another store"));
  }
  const int distant = writers < size ? network_->region()->settings().size : 0;
  slots_ = std::make_shared<Slots>(std::move(file), rank, place, size, bytes, distant);
  if (distant == 0) return;
  network_->offer(addresses_[rank].second, sizeof(Label) + bytes,
                  [slots = slots_](int process) { return slots->lend(process); });
}

Registry<Store>& Store::registry() {
  static Registry<Store> stores;
  return stores;
}

void Store::emulate_with(std::shared_ptr<Emulated> emulated, std::vector<int> members) {
  emulated_ = std::move(emulated);
  members_ = std::move(members);
}

void Store::publish(const Collective& values, int64_t version, const Cancelled& cancelled) {
  if (emulated_) emulated_->dawdle(cancelled);
  const Clock::time_point start = Clock::now();
  const size_t payload = checked_payload(values);
  slots_->write([&](std::byte* place) {
    new (place) Label{version, values.contents, true};
    place += sizeof(Label);
    for (const Buffer& buffer : values.buffers) {
      if (buffer.count > 0) std::memcpy(place, buffer.input, buffer.bytes());
      place += round_up(buffer.bytes(), kCacheLine);
    }
  });
  meter_->add({Meter::kStore, "publish", version, start, {}, payload, false});
}

int64_t Store::fetch(const Collective& values, int64_t peer, double a, double b,
                     const Cancelled& cancelled) {
  if (emulated_) emulated_->dawdle(cancelled);
  const Clock::time_point start = Clock::now();
  const size_t payload = checked_payload(values);
  if (peer < 0 || peer >= size_) {
    throw Error(concat("cannot fetch from rank ", peer, ": the ranks are 0 to ", size_ - 1));
  }
  const bool copy = a == 0 && b == 1;
  for (const Buffer& buffer : values.buffers) {
    if (!copy) numeric_index(buffer.dtype);  // refuse before writing any
  }
  const double answered = emulated_ ? emulated_->ask(members_[peer], payload, cancelled) : 0;
  const Memory slot = read(peer, cancelled);
  const Label& label = *reinterpret_cast<const Label*>(slot.get());
  if (!label.written) {
    throw Error(
        concat("rank ", peer, " has published nothing: publish in the algorithm's start()"));
  }
  if (label.contents != values.contents) {
    throw Error(concat("ranks ", rank_, " and ", peer, " have weights of other shapes or types"));
  }
  const auto queue = Queue::open({});
  const std::byte* place = slot.get() + sizeof(Label);
  for (const Buffer& buffer : values.buffers) {
    if (!copy) {
      queue->blend(buffer.dtype, buffer.output, a, buffer.input, b, place, buffer.count);
    } else if (buffer.count > 0) {
      std::memcpy(buffer.output, place, buffer.bytes());
    }
    place += round_up(buffer.bytes(), kCacheLine);
  }
  if (answered > 0) emulated_->sleep_until(answered, cancelled);
  const Traffic traffic = peer == rank_ ? Traffic{} : Traffic{payload, 1, {}};
  meter_->add({Meter::kStore, "fetch", label.version, start, traffic, payload, false});
  return label.version;
}

bool Store::is_near(int rank) const {
  return !network_ || network_->is_near(addresses_.at(rank).first);
}

// The peer's latest slot, or a copy of it.
Memory Store::read(int peer, const Cancelled& cancelled) {
  if (is_near(peer)) return slots_->read(peer);
  const size_t bytes = sizeof(Label) + bytes_;
  if (!fetched_) fetched_ = allocate({}, bytes);
  const auto [process, id] = addresses_[peer];
  network_->fetch(process, id, fetched_, bytes, cancelled);
  return fetched_;
}

// The bytes of the values, which must be those that this store was made for.
size_t Store::checked_payload(const Collective& values) const {
  size_t payload = 0, bytes = 0;
  for (const Buffer& buffer : values.buffers) {
    payload += buffer.bytes();
    bytes += round_up(buffer.bytes(), kCacheLine);
  }
  if (bytes != bytes_) throw Error(concat("this store holds ", bytes_, " bytes, not ", bytes));
  return payload;
}

}  // namespace shoal
