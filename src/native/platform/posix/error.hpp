#pragma once

#include <cerrno>
#include <system_error>

namespace relive::platform {

inline std::error_code error_code(int number = errno) { return {number, std::generic_category()}; }

}  // namespace relive::platform
