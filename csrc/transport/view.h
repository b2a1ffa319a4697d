// Some of a transport's ranks, numbered from 0.
#pragma once

#include <algorithm>
#include <atomic>

#include "transport/transport.h"

namespace shoal {

class View final : public Transport {
 public:
  // `members` are ranks of `base`, which outlives the view and may change between collectives.
  View(const std::atomic<Transport*>& base, std::vector<int> members)
      : base_(base),
        members_(std::move(members)),
        key_(group_key(members_, base.load()->size())),
        rank_(place_of(base.load()->rank())) {}

  const std::vector<int>& members() const { return members_; }
  uint32_t key() const { return key_; }
  bool whole() const { return key_ == kAllRanks; }

  int rank() const override { return rank_; }  // -1 in a process that is no member
  int size() const override { return members_.size(); }
  Limits limits() const override { return base().limits(); }
  Traffic sent() const override { return base().sent(); }
  uint64_t bytes_sent_to(int peer) const override { return base().bytes_sent_to(members_[peer]); }
  bool is_emulated() const override { return base().is_emulated(); }
  void begin(const Signature& signature, const Cancelled& cancelled) override {
    base().begin(signature, cancelled);
  }
  void turn_to(size_t segment) override { base().turn_to(segment); }
  std::byte* reserve(const std::vector<int>& peers, size_t bytes) override {
    return base().reserve(translate(peers), bytes);
  }
  void send(const std::vector<int>& peers, size_t bytes, double weight) override {
    base().send(translate(peers), bytes, weight);
  }
  Message receive(int peer) override { return base().receive(members_[peer]); }
  void release(int peer) override { base().release(members_[peer]); }
  void forward(int peer, const std::vector<int>& peers, size_t bytes, double weight) override {
    base().forward(members_[peer], translate(peers), bytes, weight);
  }
  void flush() override { base().flush(); }
  void abort(const std::string& reason) override { base().abort(reason); }
  std::unique_ptr<Transport> for_gpu(const Device& device) override {
    return whole() ? base().for_gpu(device) : nullptr;
  }

 private:
  Transport& base() const { return *base_.load(std::memory_order_relaxed); }

  int place_of(int rank) const {
    const auto found = std::find(members_.begin(), members_.end(), rank);
    return found == members_.end() ? -1 : found - members_.begin();
  }

  const std::vector<int>& translate(const std::vector<int>& peers) {
    if (whole()) return peers;
    translated_.clear();
    for (const int peer : peers) translated_.push_back(members_[peer]);
    return translated_;
  }

  const std::atomic<Transport*>& base_;
  const std::vector<int> members_;
  const uint32_t key_;
  const int rank_;
  std::vector<int> translated_;
};

}  // namespace shoal
