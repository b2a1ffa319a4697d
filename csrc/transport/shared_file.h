// Memory that processes share through an anonymous file (memfd). It has no name in /dev/shm, does
// not count against that limit, takes memory only where it is touched, and is gone when the last
// process that maps it ends.
#pragma once

#include <cstddef>
#include <string>

namespace shoal {

inline constexpr size_t kCacheLine = 64;

inline size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

class SharedFile {
 public:
  explicit SharedFile(size_t bytes);  // a new one, all zeros
  explicit SharedFile(const std::string& path);
  ~SharedFile();
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;

  // Where other processes of this user can open it while this object lives.
  std::string path() const;

  size_t bytes() const { return bytes_; }

  template <class T>
  T* at(size_t offset) const {
    return reinterpret_cast<T*>(data_ + offset);
  }

 private:
  struct Descriptor {
    ~Descriptor();
    int number;
  };

  void map();

  Descriptor file_;
  size_t bytes_ = 0;
  std::byte* data_ = nullptr;
};

}  // namespace shoal
