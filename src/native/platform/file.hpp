// Open files, whose bytes can be written at any place or mapped into memory.
#pragma once

#include <cstddef>
#include <span>
#include <system_error>

namespace relive::platform {

// Writes all of the bytes. It may move the file's own position.
[[nodiscard]] std::error_code write_at(int descriptor, size_t offset,
                                       std::span<const std::byte> bytes);

class File {
 public:
  // Keeps a duplicate of the descriptor.
  explicit File(int descriptor);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int descriptor() const { return descriptor_; }

  // Takes room on the disk for bytes [from, to). Where processes can share a file, it keeps what
  // they have put there. Elsewhere it may overwrite the bytes, so they must be unused.
  [[nodiscard]] std::error_code allocate(size_t from, size_t to) const;
  // Gives back the room of bytes [from, to), where the system can. They must be allocated again
  // before they are touched.
  void deallocate(size_t from, size_t to) const;
  // Maps bytes so that every process sees the same, and sets `start` to their address. If `start`
  // points to reserved addresses, the mapping replaces them: in place, where the system can.
  [[nodiscard]] std::error_code map(size_t offset, size_t bytes, std::byte*& start) const;

 private:
  int descriptor_;
};

}  // namespace relive::platform
