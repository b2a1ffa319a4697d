#include "transport/shared_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "error.h"

namespace shoal {
namespace {

template <class... Parts>
[[noreturn]] void fail(const Parts&... what) {
  const char* reason = std::strerror(errno);
  throw Error(concat("cannot ", what..., ": ", reason));
}

}  // namespace

SharedFile::SharedFile(size_t bytes) : file_{memfd_create("shoal", MFD_CLOEXEC)}, bytes_(bytes) {
  if (file_.number < 0 || fchmod(file_.number, 0600) != 0 || ftruncate(file_.number, bytes) != 0) {
    fail("create ", bytes, " bytes of shared memory");
  }
  map();
}

SharedFile::SharedFile(const std::string& path) : file_{open(path.c_str(), O_RDWR | O_CLOEXEC)} {
  struct stat status;
  if (file_.number < 0 || fstat(file_.number, &status) != 0) {
    fail("open the job's shared memory at ", path);
  }
  bytes_ = status.st_size;
  map();
}

SharedFile::~SharedFile() { munmap(data_, bytes_); }

SharedFile::Descriptor::~Descriptor() {
  if (number >= 0) close(number);
}

std::string SharedFile::path() const { return concat("/proc/", getpid(), "/fd/", file_.number); }

void SharedFile::map() {
  void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file_.number, 0);
  if (memory == MAP_FAILED) fail("map ", bytes_, " bytes of shared memory");
  data_ = static_cast<std::byte*>(memory);
}

}  // namespace shoal
