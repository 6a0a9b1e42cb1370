// Reserved address space, of which a growing prefix is committed: to memory, or to a file.
#pragma once

#include <cstddef>
#include <memory>

#include "platform/file.hpp"

namespace relive {

// A file in which regions lie one after another. Processes that ask for the same sizes in the same
// order get the same offsets.
class BackingFile : public platform::File {
 public:
  BackingFile(int descriptor, bool in_memory) : File(descriptor), in_memory_(in_memory) {}

  bool in_memory() const { return in_memory_; }
  // The offset of a new region, which has a header page before it.
  size_t add_region(size_t bytes);

 private:
  bool in_memory_;
  size_t end_ = 0;
};

class Region {
 public:
  // With no file, it lies in private memory.
  Region(size_t size, std::shared_ptr<BackingFile> file);
  ~Region() { release(); }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  std::byte* data() const { return data_; }

  // Makes the first `bytes` safe to touch, or throws: a full disk must not become a SIGBUS.
  void commit(size_t bytes) {
    if (bytes > committed_) grow(bytes);
  }
  void release();

 private:
  void map_file();
  void grow(size_t bytes);
  void grow_in_file(size_t target);

  std::byte* data_ = nullptr;
  size_t size_;
  size_t committed_ = 0;
  std::shared_ptr<BackingFile> file_;
  size_t offset_ = 0;
  std::byte* header_ = nullptr;  // holds how much any process has committed in the file
};

}  // namespace relive
