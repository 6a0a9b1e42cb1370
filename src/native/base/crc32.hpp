// The CRC-32 of zip and zlib.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace relive {

// `so_far` is the checksum of whatever came before the bytes.
uint32_t crc32(std::span<const std::byte> bytes, uint32_t so_far);

}  // namespace relive
