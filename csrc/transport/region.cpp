#include "transport/region.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

namespace shoal {
namespace {

constexpr uint64_t kMagic = 0x53484f414c000001;  // "SHOAL" and the version of this layout
constexpr size_t kSignatureWords = sizeof(Signature) / sizeof(uint64_t);
enum FailureState : uint32_t { kHealthy, kBeingWritten, kFailed };

[[noreturn]] void fail_call(const std::string& what) {
  throw Error(concat("cannot ", what, ": ", std::strerror(errno)));
}

}  // namespace

// A new file is all zeros, which is the starting value of every field.
struct alignas(kCacheLine) Region::Header {
  uint64_t magic;
  Settings settings;
  std::atomic<uint32_t> failure_state;
  int exited_rank;
  char reason[1024];
};

struct Region::Member {
  alignas(kCacheLine) std::atomic<uint32_t> asleep;
  std::atomic<int> pid;
  std::atomic<bool> exited;
  alignas(kCacheLine) std::atomic<uint64_t> version;  // odd while the signature is being written
  std::atomic<uint64_t> signature[kSignatureWords];
};

std::shared_ptr<Region> Region::create(const Settings& settings) {
  if (settings.size < 1 || settings.size > kMaxSize) {
    throw Error(concat("a host runs 1 to ", kMaxSize, " workers, not ", settings.size));
  }
  std::shared_ptr<Region> region(new Region);
  region->fd_ = memfd_create("shoal", MFD_CLOEXEC);
  if (region->fd_ < 0) fail_call("create shared memory");
  const size_t bytes = region->lay_out(settings.size);
  if (fchmod(region->fd_, 0600) != 0 || ftruncate(region->fd_, bytes) != 0) {
    fail_call(concat("set up ", bytes, " bytes of shared memory"));
  }
  region->map(bytes);
  region->header_->magic = kMagic;
  region->header_->settings = settings;
  region->lay_out(settings.size);
  return region;
}

std::shared_ptr<Region> Region::open(const std::string& path) {
  std::shared_ptr<Region> region(new Region);
  region->fd_ = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  struct stat status;
  if (region->fd_ < 0 || fstat(region->fd_, &status) != 0) {
    fail_call(concat("open the launcher's shared memory at ", path));
  }
  const size_t bytes = status.st_size;
  if (bytes >= sizeof(Header)) region->map(bytes);
  if (!region->header_ || region->header_->magic != kMagic ||
      region->lay_out(region->settings().size) != bytes) {
    throw Error(concat(path, " is not the shared memory of this version of Shoal: ",
                       "use the same installation for the launcher and the workers"));
  }
  return region;
}

Region::~Region() {
  if (header_) munmap(header_, bytes_);
  if (fd_ >= 0) close(fd_);
}

void Region::map(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0);
  if (memory == MAP_FAILED) fail_call(concat("map ", bytes, " bytes of shared memory"));
  header_ = static_cast<Header*>(memory);
  bytes_ = bytes;
}

// Returns the region's length, and finds its parts if it is mapped.
size_t Region::lay_out(int size) {
  constexpr size_t kPage = 4096;
  const size_t lanes = sizeof(Header) + size * sizeof(Member);
  const size_t outboxes = (lanes + sizeof(Lane) * size * size + kPage - 1) / kPage * kPage;
  size_ = size;
  if (auto* base = reinterpret_cast<std::byte*>(header_)) {
    members_ = reinterpret_cast<Member*>(base + sizeof(Header));
    lanes_ = reinterpret_cast<Lane*>(base + lanes);
    outboxes_ = base + outboxes;
  }
  return outboxes + size * kOutboxBytes;
}

std::string Region::path() const { return concat("/proc/", getpid(), "/fd/", fd_); }

const Region::Settings& Region::settings() const { return header_->settings; }

void Region::join(int rank) {
  if (rank < 0 || rank >= size_) throw Error(concat("there is no rank ", rank, " among ", size_));
  int holder = 0;
  if (!members_[rank].pid.compare_exchange_strong(holder, getpid())) {
    throw Error(concat("process ", getpid(), " cannot be rank ", rank, ", because process ", holder,
                       " is: only one process of each worker may call collectives"));
  }
}

int Region::pid(int rank) const { return members_[rank].pid; }

void Region::mark_exited(int rank) {
  members_[rank].exited = true;
  for (int other = 0; other < size_; ++other) wake(other);
}

bool Region::has_exited(int rank) const { return members_[rank].exited; }

void Region::announce(int rank, const Signature& signature) {
  Member& member = members_[rank];
  uint64_t words[kSignatureWords];
  std::memcpy(words, &signature, sizeof words);
  const uint64_t version = member.version.load(std::memory_order_relaxed);
  member.version.store(version + 1, std::memory_order_relaxed);
  for (size_t i = 0; i < kSignatureWords; ++i) {
    member.signature[i].store(words[i], std::memory_order_release);
  }
  member.version.store(version + 2, std::memory_order_release);
}

std::optional<Signature> Region::announced(int rank) const {
  const Member& member = members_[rank];
  const uint64_t version = member.version;
  uint64_t words[kSignatureWords];
  for (size_t i = 0; i < kSignatureWords; ++i) words[i] = member.signature[i];
  if (version % 2 == 1 || member.version != version) return std::nullopt;
  Signature signature;
  std::memcpy(&signature, words, sizeof words);
  return signature;
}

void Region::fail(const Failure& failure) {
  uint32_t state = kHealthy;
  if (!header_->failure_state.compare_exchange_strong(state, kBeingWritten)) return;
  header_->exited_rank = failure.exited_rank;
  std::snprintf(header_->reason, sizeof header_->reason, "%s", failure.reason.c_str());
  header_->failure_state = kFailed;
  for (int rank = 0; rank < size_; ++rank) wake(rank);
}

std::optional<Region::Failure> Region::failure() const {
  if (header_->failure_state != kFailed) return std::nullopt;
  return Failure{header_->reason, header_->exited_rank};
}

void Region::prepare_to_sleep(int rank) { members_[rank].asleep = 1; }

void Region::stay_awake(int rank) { members_[rank].asleep = 0; }

void Region::sleep(int rank, double seconds) {
  const auto nanoseconds = static_cast<int64_t>(seconds * 1e9);
  const timespec limit = {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  syscall(SYS_futex, &members_[rank].asleep, FUTEX_WAIT, 1, &limit, nullptr, 0);
  stay_awake(rank);
}

void Region::wake(int rank) {
  std::atomic<uint32_t>& asleep = members_[rank].asleep;
  if (asleep && asleep.exchange(0)) syscall(SYS_futex, &asleep, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

}  // namespace shoal
