#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace shoal {

// The one error that native code throws. Python sees it as shoal.CollectiveError.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

}  // namespace shoal
