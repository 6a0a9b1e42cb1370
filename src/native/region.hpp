// Flat memory. Everything that a buffer holds is an array in a region, with no pointers inside,
// and all zeros is the empty state. So the kernel can't tell the heap from a mapped file.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "errors.hpp"

namespace relive {

inline constexpr size_t kCacheLine = 64;

inline void prefetch(const void* address) { __builtin_prefetch(address); }

// Keeps the compiler from moving writes across, so that a killed process has made them in order.
inline void keep_order() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// A file in which regions lie one after another. Processes that ask for the same sizes in the same
// order get the same places.
class File {
 public:
  // It duplicates the descriptor.
  File(int descriptor, bool in_memory);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int descriptor() const { return descriptor_; }
  bool in_memory() const { return in_memory_; }
  // The offset of a new region, which has a spare page before it.
  size_t claim(size_t bytes);

 private:
  int descriptor_;
  bool in_memory_;
  size_t end_ = 0;
};

// Reserved address space, of which a growing prefix is backed by memory or by a file.
class Region {
 public:
  // With no file, it lies on the heap.
  Region(size_t size, std::shared_ptr<File> file);
  ~Region() { release(); }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  std::byte* data() const { return data_; }

  // Makes the first `bytes` safe to touch, or throws: a full disk must not become a SIGBUS.
  void back(size_t bytes) {
    if (bytes > backed_) grow(bytes);
  }
  void release();

 private:
  void map_file();
  void grow(size_t bytes);
  void grow_in_file(size_t target);

  std::byte* data_ = nullptr;
  size_t size_;
  size_t backed_ = 0;
  std::shared_ptr<File> file_;
  size_t offset_ = 0;
  size_t* backed_by_anyone_ = nullptr;  // in the spare page
};

// Gives each named array its region: in the file of that name, else in the file named "shared",
// else on the heap.
class Allocator {
 public:
  explicit Allocator(const std::map<std::string, int>& descriptors);

  Region& operator()(const char* name, size_t bytes);
  std::map<std::string, int> descriptors() const;
  bool uses_files() const { return !files_.empty(); }
  // Null unless other processes may map the same memory.
  std::shared_ptr<File> shared_file() const { return file_named("shared"); }
  void release();

 private:
  std::shared_ptr<File> file_named(const char* name) const;

  std::map<std::string, std::shared_ptr<File>> files_;
  std::deque<Region> regions_;
};

template <class T>
class Array {
 public:
  Array(Allocator& allocate, const char* name, size_t count)
      : region_(allocate(name, count * sizeof(T))),
        count_(count),
        data_(reinterpret_cast<T*>(region_.data())) {}

  T& operator[](size_t index) const { return *range(index, 1); }
  T* range(size_t first, size_t count) const {
    if (count > count_ || first > count_ - count) {
      fail<std::out_of_range>("index ", first, " is outside an array of ", count_);
    }
    return data_ + first;
  }
  size_t size() const { return count_; }
  size_t nbytes() const { return count_ * sizeof(T); }
  void back(size_t count) { region_.back(std::min(count, count_) * sizeof(T)); }

 private:
  Region& region_;
  size_t count_;
  T* data_;
};

// An array that is backed whole from the start.
template <class T>
class FixedArray : public Array<T> {
 public:
  FixedArray(Allocator& allocate, const char* name, size_t count)
      : Array<T>(allocate, name, count) {
    this->back(count);
  }
};

// One struct in a region of its own.
template <class T>
class Record {
 public:
  Record(Allocator& allocate, const char* name) : array_(allocate, name, 1), value_(&array_[0]) {}

  T* operator->() const { return value_; }
  T& operator*() const { return *value_; }

 private:
  FixedArray<T> array_;
  T* value_;
};

}  // namespace relive
