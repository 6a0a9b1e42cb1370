// Memory for the arrays of a batch.
//
// For images, the page faults of a fresh allocation cost more than the copy. So large blocks are
// kept, up to a limit, once the user has dropped them.
#pragma once

#include <cstddef>
#include <memory>

namespace relive {

struct ResultDeleter {
  void operator()(std::byte* data) const noexcept;
};

using ResultMemory = std::unique_ptr<std::byte, ResultDeleter>;

// Uninitialised, and aligned to a cache line. Safe in any thread, with no lock that a fork could
// leave held.
ResultMemory allocate_result(size_t bytes);

}  // namespace relive
