#pragma once

#ifndef NOMINMAX
#define NOMINMAX
#endif
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <system_error>

namespace relive::platform {

// This thread's last Windows error, as the `errno` that Python would give it.
inline std::error_code last_error() {
  using enum std::errc;
  switch (GetLastError()) {
    case ERROR_NOT_ENOUGH_MEMORY:
    case ERROR_OUTOFMEMORY:
    case ERROR_COMMITMENT_LIMIT:
      return make_error_code(not_enough_memory);
    case ERROR_DISK_FULL:
    case ERROR_HANDLE_DISK_FULL:
    case ERROR_DISK_QUOTA_EXCEEDED:
      return make_error_code(no_space_on_device);
    case ERROR_FILE_TOO_LARGE:
      return make_error_code(file_too_large);
    case ERROR_ACCESS_DENIED:
    case ERROR_LOCK_VIOLATION:
      return make_error_code(permission_denied);
    case ERROR_INVALID_HANDLE:
      return make_error_code(bad_file_descriptor);
    default:
      return make_error_code(io_error);
  }
}

}  // namespace relive::platform
