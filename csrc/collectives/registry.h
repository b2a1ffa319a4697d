#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "error.h"

namespace shoal {

// TensorFlow's ops hold only an id, and find its group, store or bypass when they run.
template <class T>
class Registry {
 public:
  void add(uint32_t id, const std::shared_ptr<T>& object) {
    const std::lock_guard lock(mutex_);
    objects_[id] = object;
  }

  std::shared_ptr<T> find(uint32_t id) {
    const std::lock_guard lock(mutex_);
    if (auto object = objects_[id].lock()) return object;
    throw Error("this op was built for a group, store or bypass that this process does not have");
  }

 private:
  std::mutex mutex_;
  std::map<uint32_t, std::weak_ptr<T>> objects_;
};

}  // namespace shoal
