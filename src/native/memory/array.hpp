// The flat arrays in which a buffer keeps all its state. They contain no pointers, and all zeros is
// the empty state, so the same code runs on private memory, shared memory and mapped files.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/errors.hpp"
#include "memory/allocator.hpp"
#include "platform/cpu.hpp"

namespace relive {

// An array of fixed size that gets its memory bit by bit. Every index is checked against the size.
// The caller must commit an element before touching it.
template <class T>
class Array {
 public:
  Array(Allocator& allocator, const char* name, size_t count)
      : region_(allocator.new_region(name, count * sizeof(T))),
        count_(count),
        data_(reinterpret_cast<T*>(region_.data())) {}

  T& operator[](size_t index) const {
    if (index >= count_) fail_outside(index);
    return data_[index];
  }
  T* range(size_t first, size_t count) const {
    if (count > count_ || first > count_ - count) fail_outside(first);
    return data_ + first;
  }
  size_t size() const { return count_; }
  size_t nbytes() const { return count_ * sizeof(T); }
  // Commits the first `count` elements, or throws.
  void commit(size_t count) { region_.commit(std::min(count, count_) * sizeof(T)); }

 private:
  [[noreturn]] void fail_outside(size_t index) const {
    fail<std::out_of_range>("index ", index, " is outside an array of ", count_);
  }

  Region& region_;
  size_t count_;
  T* data_;
};

// An array that is committed whole from the start.
template <class T>
class FixedArray : public Array<T> {
 public:
  FixedArray(Allocator& allocator, const char* name, size_t count)
      : Array<T>(allocator, name, count) {
    this->commit(count);
  }
};

// A single value in the allocator's memory, used like a pointer.
template <class T>
class Record {
 public:
  Record(Allocator& allocator, const char* name) : array_(allocator, name, 1), value_(&array_[0]) {}

  T* operator->() const { return value_; }
  T& operator*() const { return *value_; }

 private:
  FixedArray<T> array_;
  T* value_;
};

}  // namespace relive
