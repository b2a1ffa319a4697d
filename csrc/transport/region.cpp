#include "transport/region.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace shoal {
namespace {

constexpr uint64_t kMagic = 0x53484f414c000003;  // "SHOAL" and the version of this layout
constexpr size_t kSignatureWords = sizeof(Signature) / sizeof(uint64_t);
enum FailureState : uint32_t { kHealthy, kBeingWritten, kFailed };

// How many of the first `most` bytes are whole UTF-8 characters. Python cannot show half of one.
size_t whole_characters(const std::string& text, size_t most) {
  size_t length = std::min(text.size(), most);
  while (length > 0 && (text[length] & 0xc0) == 0x80) --length;
  return length;
}

}  // namespace

// A new file is all zeros, which is the starting value of every field.
struct alignas(kCacheLine) Region::Header {
  uint64_t magic;
  Settings settings;
  std::atomic<uint32_t> failure_state;
  int exited_rank;
  std::atomic<bool> doomed;
  char reason[kReasonBytes];
};

struct Region::Member {
  alignas(kCacheLine) std::atomic<uint32_t> asleep;
  std::atomic<int> pid;
  std::atomic<bool> exited;
  std::atomic<Wait> wait;
  alignas(kCacheLine) std::atomic<uint64_t> version;  // odd while the signature is being written
  std::atomic<uint64_t> signature[kSignatureWords];
};

struct Region::Layout {
  explicit Layout(const Settings& settings) {
    const int size = settings.size;
    if (size < 1 || size > kMaxSize) {
      throw Error(concat("a job has 1 to ", kMaxSize, " workers, not ", size));
    }
    lanes = sizeof(Header) + size * sizeof(Member);
    outboxes = round_up(lanes + sizeof(Lane) * size * size, 4096);
    bytes = outboxes + size * settings.outbox_bytes;
  }

  size_t lanes, outboxes, bytes;
};

Region::Region(const Settings& settings)
    : file_(Layout(settings).bytes), header_(file_.at<Header>(0)) {
  header_->magic = kMagic;
  header_->settings = settings;
  find_parts();
}

Region::Region(const std::string& path) : file_(path), header_(file_.at<Header>(0)) {
  if (file_.bytes() < sizeof(Header) || header_->magic != kMagic ||
      Layout(settings()).bytes != file_.bytes()) {
    throw Error(concat(path, " is not the shared memory of this version of Shoal: ",
                       "use the same installation for the launcher and the workers"));
  }
  find_parts();
}

void Region::find_parts() {
  size_ = settings().size;
  const Layout layout(settings());
  members_ = file_.at<Member>(sizeof(Header));
  lanes_ = file_.at<Lane>(layout.lanes);
  outboxes_ = file_.at<std::byte>(layout.outboxes);
}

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

void Region::set_wait(int rank, const Wait& wait) { members_[rank].wait = wait; }

Wait Region::wait_of(int rank) const { return members_[rank].wait; }

// The signature is read last, so it is no older than the wait or the exit.
Region::Status Region::status(int rank) const {
  const bool exited = has_exited(rank);
  const Wait wait = wait_of(rank);
  return {announced(rank), wait, exited};
}

void Region::set_status(int rank, const Status& status) {
  if (!status.announced) return;
  announce(rank, *status.announced);
  set_wait(rank, status.wait);
  members_[rank].exited = status.exited;
}

void Region::fail(const Failure& failure) {
  uint32_t state = kHealthy;
  if (!header_->failure_state.compare_exchange_strong(state, kBeingWritten)) {
    // So that the caller reports the first failure too. Its writer may be killed before it is done.
    for (int tries = 0; tries < 1000 && header_->failure_state != kFailed; ++tries) usleep(1000);
    return;
  }
  header_->exited_rank = failure.exited_rank;
  failure.reason.copy(header_->reason, whole_characters(failure.reason, kReasonBytes - 1));
  header_->failure_state = kFailed;
  for (int rank = 0; rank < size_; ++rank) wake(rank);
}

std::optional<Region::Failure> Region::failure() const {
  if (header_->failure_state != kFailed) return std::nullopt;
  return Failure{header_->reason, header_->exited_rank};
}

void Region::doom(const std::string& reason) {
  fail({reason, -1});
  header_->doomed = true;
}

bool Region::is_doomed() const { return header_->doomed; }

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
