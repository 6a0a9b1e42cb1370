// Reserved address space, of which a growing prefix is committed: to memory, or to a file.
#pragma once

#include <cstddef>

#include "platform/file.hpp"

namespace relive {

// A file that regions lie in. It is `in_memory` if it is shared memory, and not on a disk.
class BackingFile : public platform::File {
 public:
  BackingFile(int descriptor, bool in_memory) : File(descriptor), in_memory_(in_memory) {}

  bool in_memory() const { return in_memory_; }

 private:
  bool in_memory_;
};

// Where a region lies: at an offset in a file or, with no file, in private memory.
struct Placement {
  BackingFile* file = nullptr;
  size_t offset = 0;
  // Whether parts will be discarded. Such a region gets no huge pages, since a huge page can only
  // be given back whole.
  bool may_shrink = false;

  // The room that a region of so many bytes takes in the file, with its header page and alignment.
  size_t room_for(size_t bytes) const;
  // The size to reserve for an array of `bytes`. A large private array is rounded up to whole huge
  // pages, so that its end can lie in a huge page too.
  size_t padded(size_t bytes) const;
};

class Region {
 public:
  Region(size_t size, Placement placement);
  ~Region() { release(); }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  std::byte* data() const { return data_; }

  // Makes the first `bytes` safe to touch, or throws: a full disk must not become a SIGBUS.
  void commit(size_t bytes) {
    if (bytes > committed_) grow(bytes);
  }
  // Gives committed bytes back to the system. `reclaim` makes them safe to touch again, or throws.
  void discard(size_t offset, size_t bytes);
  void reclaim(size_t offset, size_t bytes);
  void release();

 private:
  void map_file();
  void grow(size_t bytes);
  void grow_in_file(size_t target);

  std::byte* data_ = nullptr;
  size_t size_;
  size_t committed_ = 0;
  BackingFile* file_;
  size_t offset_ = 0;
  bool on_heap_ = false, may_shrink_;
  std::byte* header_ = nullptr;  // holds how much any process has committed in the file
};

}  // namespace relive
