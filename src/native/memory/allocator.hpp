// Decides where each of a buffer's arrays lives: in the file of its name, else in the file named
// "shared", else in private memory.
#pragma once

#include <deque>
#include <map>
#include <string>

#include "memory/region.hpp"

namespace relive {

using FileDescriptors = std::map<std::string, int>;

class Allocator {
 public:
  explicit Allocator(const FileDescriptors& descriptors) {
    for (const auto& [name, descriptor] : descriptors) {
      files_.try_emplace(name, descriptor, name == "shared");
    }
  }

  // Where the next array of this name will lie. `claim` then takes the room there. Processes that
  // claim the same sizes in the same order get the same offsets.
  Placement placement_for(const char* name) {
    BackingFile* file = files_.contains(name) ? &files_.at(name) : shared_file();
    return {file, file_ends_[file]};
  }
  void claim(Placement placement, size_t room) { file_ends_[placement.file] += room; }

  Region& new_region(size_t bytes, Placement placement) {
    return regions_.emplace_back(bytes, placement);
  }
  Region& new_region(const char* name, size_t bytes) {
    const Placement placement = placement_for(name);
    claim(placement, placement.room_for(bytes));
    return new_region(placement.padded(bytes), placement);
  }

  FileDescriptors descriptors() const {
    FileDescriptors listed;
    for (const auto& [name, file] : files_) listed[name] = file.descriptor();
    return listed;
  }
  bool uses_files() const { return !files_.empty(); }
  // Null unless other processes may map the same memory.
  BackingFile* shared_file() { return files_.contains("shared") ? &files_.at("shared") : nullptr; }

  void release() {
    for (Region& region : regions_) region.release();
    files_.clear();
  }

 private:
  std::map<std::string, BackingFile> files_;
  std::map<const BackingFile*, size_t> file_ends_;
  std::deque<Region> regions_;
};

}  // namespace relive
