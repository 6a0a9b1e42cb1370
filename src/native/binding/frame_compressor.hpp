// Replaces a write's frames by compressed frames, before the lock is taken. Python's codec does the
// compressing, and is called only for the frames that are new.
//
// A frame that equals a frame of the stream's step before reuses that frame's compressed bytes. So
// the kernel can share and compare compressed frames as it does raw frames, even if the codec has
// changed in between.
#pragma once

#include <unordered_map>

#include "binding/streams.hpp"
#include "ring/steps.hpp"

namespace relive::binding {

// A compressor serves one writer, and is used with the GIL held.
class FrameCompressor {
 public:
  // The frames of a stream's newest `next_obs`, field after field.
  struct Newest {
    std::vector<std::byte> raw;
    std::vector<nb::bytes> compressed;
  };
  // What a write in progress holds: each stream's new `Newest`, and the compressed frames that its
  // steps point to.
  struct Write {
    std::unordered_map<int64_t, Newest> newest;
    std::vector<nb::bytes> frames;
  };

  // `encode(field, frame)` and `decode(field, compressed)` each take and return bytes.
  FrameCompressor(nb::object encode, nb::object decode)
      : encode_(std::move(encode)), decode_(std::move(decode)) {}

  // Points `steps` at compressed frames, which the result keeps alive. `streams` is null for a
  // restore, in which nothing depends on the steps stored before.
  Write compress(Store& store, Streams* streams, Steps& steps);
  // Keeps each stream's newest frames for the next write. Call it once the write has succeeded.
  void remember(Write write);

 private:
  Newest take_newest(const RowFormat& format, Streams* streams, int64_t stream);
  nb::bytes call(const nb::object& function, size_t field, Bytes bytes) const;

  nb::object encode_, decode_;
  // Raw frames are large, so only this many bytes of them are remembered. The newest frames of any
  // other stream are read from the store and decoded again.
  static constexpr size_t kMaxRememberedBytes = size_t{16} << 20;
  std::unordered_map<int64_t, Newest> remembered_;
};

// Calls `write` with the frames of `steps` compressed, if there is a compressor.
template <class Work>
auto with_compressed_frames(FrameCompressor* compressor, Store& store, Streams* streams,
                            Steps& steps, Work write) {
  if (!compressor) return write();
  FrameCompressor::Write held = compressor->compress(store, streams, steps);
  const auto result = write();
  compressor->remember(std::move(held));
  return result;
}

}  // namespace relive::binding
