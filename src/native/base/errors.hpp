// The kernel's exceptions. The binding maps each to the Python error of the same meaning.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace relive {

// A draw needs steps or episodes that the buffer doesn't hold yet.
struct NotEnoughData : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A read names a step that is not in the buffer.
struct NotStored : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The caller has chosen a step for a draw, and no draw may take that step.
struct Undrawable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A write holds a value that can't be stored.
struct InvalidValue : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An add would evict a step that is to be kept.
struct BufferFull : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A process changes its copy of another process's buffer.
struct ChangedCopy : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A rate limit wants the call to wait, and to be made again.
struct RateLimited : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws an `Error` whose message is `parts`, joined. It is never inlined, so that building the
// message costs the hot paths nothing.
template <class Error = std::invalid_argument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

}  // namespace relive
