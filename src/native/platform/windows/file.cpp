#include "platform/file.hpp"

#include <io.h>

#include <algorithm>
#include <cstdlib>

#include "platform/address_space.hpp"
#include "platform/windows/system.hpp"

// This header needs the types of windows.h, and so comes after it.
#include <winioctl.h>

#ifdef __MINGW32__  // whose headers leave it out
extern "C" _invalid_parameter_handler _set_thread_local_invalid_parameter_handler(
    _invalid_parameter_handler);
#endif

namespace relive::platform {
namespace {

// The Windows handle of a descriptor. By default the C runtime ends the process when it is given a
// descriptor that isn't open, and the empty handler prevents that.
HANDLE handle_of(int descriptor) {
  const auto before = _set_thread_local_invalid_parameter_handler(
      [](const wchar_t*, const wchar_t*, const wchar_t*, unsigned, uintptr_t) {});
  const intptr_t handle = _get_osfhandle(descriptor);
  _set_thread_local_invalid_parameter_handler(before);
  return reinterpret_cast<HANDLE>(handle);
}

DWORD high_word(size_t value) { return static_cast<DWORD>(value >> 32); }
DWORD low_word(size_t value) { return static_cast<DWORD>(value); }

// A file system may refuse, and the file then merely takes all its room.
void make_sparse(int descriptor) {
  DWORD returned;
  DeviceIoControl(handle_of(descriptor), FSCTL_SET_SPARSE, nullptr, 0, nullptr, 0, &returned,
                  nullptr);
}

}  // namespace

std::error_code write_at(int descriptor, size_t offset, std::span<const std::byte> bytes) {
  // A write past the end would first fill the gap with zeros, and a checkpoint has large ones.
  if (LARGE_INTEGER size; GetFileSizeEx(handle_of(descriptor), &size) &&
                          offset > static_cast<size_t>(size.QuadPart) + kHugePage) {
    make_sparse(descriptor);
  }
  while (!bytes.empty()) {
    OVERLAPPED place{};
    place.Offset = low_word(offset), place.OffsetHigh = high_word(offset);
    DWORD written;
    const DWORD count = low_word(std::min(bytes.size(), size_t{1} << 30));
    if (!WriteFile(handle_of(descriptor), bytes.data(), count, &written, &place))
      return last_error();
    bytes = bytes.subspan(written), offset += written;
  }
  return {};
}

// A mapping makes its file as long as itself, so the file has to be sparse.
File::File(int descriptor) {
  HANDLE copy;
  const HANDLE process = GetCurrentProcess(), original = handle_of(descriptor);
  const bool is_copied =
      original != INVALID_HANDLE_VALUE &&
      DuplicateHandle(process, original, process, &copy, 0, FALSE, DUPLICATE_SAME_ACCESS);
  descriptor_ = is_copied ? _open_osfhandle(reinterpret_cast<intptr_t>(copy), 0) : -1;
  if (descriptor_ < 0) {
    if (is_copied) CloseHandle(copy);
    const auto cause = is_copied ? std::errc::too_many_files_open : std::errc::bad_file_descriptor;
    throw std::system_error(make_error_code(cause), "can't keep the buffer's file open");
  }
  make_sparse(descriptor_);
}

File::~File() { _close(descriptor_); }

// Only a write takes room in a sparse file.
std::error_code File::allocate(size_t from, size_t to) const {
  static constexpr std::byte kZeros[kPageMultiple] = {};
  for (; from < to; from += kPageMultiple) {
    const auto zeros = std::span(kZeros, std::min(to - from, kPageMultiple));
    if (const std::error_code error = write_at(descriptor_, from, zeros)) return error;
  }
  return {};
}

// NTFS frees room in units of 64 KiB, and the pages that come here are smaller.
void File::deallocate(size_t, size_t) const {}

std::error_code File::map(size_t offset, size_t bytes, std::byte*& start) const {
  const size_t end = offset + bytes;
  const HANDLE mapping = CreateFileMappingW(handle_of(descriptor_), nullptr, PAGE_READWRITE,
                                            high_word(end), low_word(end), nullptr);
  if (!mapping) return last_error();
  void* view = MapViewOfFile(mapping, FILE_MAP_WRITE, high_word(offset), low_word(offset), bytes);
  const std::error_code error = view ? std::error_code() : last_error();
  CloseHandle(mapping);  // the view keeps it
  if (error) return error;
  if (start) release_addresses(start, bytes);
  start = static_cast<std::byte*>(view);
  return {};
}

}  // namespace relive::platform
