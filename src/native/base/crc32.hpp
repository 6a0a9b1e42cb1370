// The CRC-32 of zip and zlib.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace relive {

// Continues a checksum over `bytes`. `so_far` is the checksum of all the bytes before them, or 0.
uint32_t crc32(std::span<const std::byte> bytes, uint32_t so_far);

}  // namespace relive
