// Replaces a write's frames by compressed ones, before the lock is taken. Python's codec does the
// compressing, and this sees to it that it gets each frame only once.
//
// A frame that equals one of the stream's step before takes that one's compressed bytes. So the
// kernel can share and compare compressed frames as it does others, even if the codec has changed.
#pragma once

#include <unordered_map>

#include "binding/streams.hpp"
#include "ring/steps.hpp"

namespace relive::binding {

// It serves one writer, and is used with the GIL held.
class FrameCompressor {
 public:
  // The frames of a stream's newest `next_obs`, field after field.
  struct Newest {
    std::vector<std::byte> raw;
    std::vector<nb::bytes> compressed;
  };
  // What one write holds on to.
  struct Write {
    std::unordered_map<int64_t, Newest> newest;
    std::vector<nb::bytes> frames;
  };

  // `encode(field, frame)` and `decode(field, compressed)` each take and return bytes.
  FrameCompressor(nb::object encode, nb::object decode)
      : encode_(std::move(encode)), decode_(std::move(decode)) {}

  // `streams` is null for a restore, in which nothing depends on the steps before.
  Write compress(Store& store, Streams* streams, Steps& steps);
  // After the write has succeeded.
  void remember(Write write);

 private:
  Newest take_newest(const RowFormat& format, Streams* streams, int64_t stream);
  nb::bytes call(const nb::object& function, size_t field, Bytes bytes) const;

  nb::object encode_, decode_;
  // Raw frames are large, so only so many streams are remembered. The others' are decoded again.
  static constexpr size_t kMaxRememberedBytes = size_t{16} << 20;
  std::unordered_map<int64_t, Newest> remembered_;
};

// Calls `write` with the frames of `steps` compressed, if there is a compressor.
template <class Write>
auto with_compressed_frames(FrameCompressor* compressor, Store& store, Streams* streams,
                            Steps& steps, Write write) {
  if (!compressor) return write();
  FrameCompressor::Write held = compressor->compress(store, streams, steps);
  const auto result = write();
  compressor->remember(std::move(held));
  return result;
}

}  // namespace relive::binding
