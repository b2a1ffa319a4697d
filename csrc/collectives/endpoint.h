// What all the groups of one process share: the transport, and one order for their collectives.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>

#include "collectives/meter.h"
#include "transport/emulated.h"

namespace shoal {

class Endpoint {
 public:
  explicit Endpoint(std::unique_ptr<Transport> base)
      : transport(std::move(base)), meter(std::make_shared<Meter>(transport->rank())) {}

  uint64_t take_ticket() { return next_ticket_++; }

  // Holds the endpoint from the moment that every earlier ticket has finished.
  class Turn {
   public:
    Turn(Endpoint& endpoint, uint64_t ticket, const Cancelled& cancelled) : endpoint_(endpoint) {
      std::unique_lock lock(endpoint.mutex_);
      const auto arrived = [&] { return endpoint.current_ticket_ == ticket; };
      for (bool aborted = false; !arrived();) {
        if (endpoint.changed_.wait_for(lock, std::chrono::milliseconds(50), arrived)) break;
        lock.unlock();
        // The earlier tickets then fail promptly, and this one fails when it begins.
        if (!aborted && cancelled && (aborted = cancelled())) endpoint.interrupt();
        lock.lock();
      }
    }

    ~Turn() {
      const std::lock_guard lock(endpoint_.mutex_);
      ++endpoint_.current_ticket_;
      endpoint_.changed_.notify_all();
    }

    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    Endpoint& endpoint_;
  };

  void interrupt() { transport->abort(concat("rank ", transport->rank(), " was interrupted")); }

  const std::unique_ptr<Transport> transport;
  const std::shared_ptr<Meter> meter;
  Emulated emulated{*transport};
  std::atomic<Transport*> in_use{transport.get()};  // by collectives: one of those two
  // The collectives so far, by the key of their members. Only the holder of a turn uses it.
  std::map<uint32_t, uint64_t> sequences;

 private:
  std::atomic<uint64_t> next_ticket_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t current_ticket_ = 0;
};

}  // namespace shoal
