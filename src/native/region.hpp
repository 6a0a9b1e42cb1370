// Flat memory. Everything that a buffer holds is an array in a region, with no pointers inside,
// and all zeros is the empty state. So the kernel can't tell the heap from a mapped file.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "errors.hpp"

namespace relive {

inline constexpr size_t kCacheLine = 64;

inline void prefetch(const void* address) { __builtin_prefetch(address); }

// Reserved address space, of which a growing prefix is backed by memory or by a file.
class Region {
 public:
  // `file` is a descriptor to map, which the region duplicates, or -1 for the heap.
  Region(size_t size, int file);
  ~Region() { release(); }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  bool in_file() const { return file_ >= 0; }

  // Makes the first `bytes` safe to touch, or throws: a full disk must not become a SIGBUS.
  void back(size_t bytes) {
    if (bytes > backed_) grow(bytes);
  }
  void release();

 private:
  void grow(size_t bytes);

  std::byte* data_ = nullptr;
  size_t size_;
  size_t backed_ = 0;
  int file_ = -1;
};

// Python's choice of where the named array lives.
using Allocator = std::function<std::shared_ptr<Region>(const char* name, size_t bytes)>;

template <class T>
class Array {
 public:
  Array(const Allocator& allocate, const char* name, size_t count)
      : region_(allocate(name, count * sizeof(T))), count_(count) {
    if (!region_ || region_->size() < count * sizeof(T)) fail("region '", name, "' is too small");
    data_ = reinterpret_cast<T*>(region_->data());
  }

  T& operator[](size_t index) const { return *range(index, 1); }
  T* range(size_t first, size_t count) const {
    if (count > count_ || first > count_ - count) {
      fail<std::out_of_range>("index ", first, " is outside an array of ", count_);
    }
    return data_ + first;
  }
  size_t size() const { return count_; }
  size_t nbytes() const { return count_ * sizeof(T); }
  void back(size_t count) { region_->back(std::min(count, count_) * sizeof(T)); }

 private:
  std::shared_ptr<Region> region_;
  size_t count_;
  T* data_;
};

// An array that is backed whole from the start.
template <class T>
class FixedArray : public Array<T> {
 public:
  FixedArray(const Allocator& allocate, const char* name, size_t count)
      : Array<T>(allocate, name, count) {
    this->back(count);
  }
};

// One struct in a region of its own.
template <class T>
class Record {
 public:
  Record(const Allocator& allocate, const char* name)
      : array_(allocate, name, 1), value_(&array_[0]) {}

  T* operator->() const { return value_; }
  T& operator*() const { return *value_; }

 private:
  FixedArray<T> array_;
  T* value_;
};

}  // namespace relive
