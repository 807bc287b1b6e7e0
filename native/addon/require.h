#pragma once

#include <sstream>
#include <stdexcept>

namespace octavo {

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// The message is only put together on failure.
template <typename... Parts>
void require(bool holds, Parts... parts) {
  if (!holds) refuse(parts...);
}

}  // namespace octavo
