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
      files_[name] = std::make_shared<BackingFile>(descriptor, name == "shared");
    }
  }

  Region& new_region(const char* name, size_t bytes) {
    const auto own_file = file_named(name);
    return regions_.emplace_back(bytes, own_file ? own_file : shared_file());
  }

  FileDescriptors descriptors() const {
    FileDescriptors listed;
    for (const auto& [name, file] : files_) listed[name] = file->descriptor();
    return listed;
  }
  bool uses_files() const { return !files_.empty(); }
  // Null unless other processes may map the same memory.
  std::shared_ptr<BackingFile> shared_file() const { return file_named("shared"); }

  void release() {
    for (Region& region : regions_) region.release();
    files_.clear();
  }

 private:
  std::shared_ptr<BackingFile> file_named(const char* name) const {
    const auto found = files_.find(name);
    return found == files_.end() ? nullptr : found->second;
  }

  std::map<std::string, std::shared_ptr<BackingFile>> files_;
  std::deque<Region> regions_;
};

}  // namespace relive
