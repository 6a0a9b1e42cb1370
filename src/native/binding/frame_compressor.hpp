// Replaces a write's frames by compressed frames, before the lock is taken. Python's codec does the
// compressing, and is called only for the frames that are new.
//
// A frame that equals a frame of the stream's step before reuses that frame's compressed bytes. So
// the kernel can share and compare compressed frames as it does raw frames, even if the codec has
// changed in between.
#pragma once

#include <list>
#include <map>
#include <unordered_map>

#include "binding/streams.hpp"
#include "ring/steps.hpp"

namespace relive::binding {

// The frames of a stream's newest `next_obs`, field after field.
struct NewestFrames {
  std::vector<std::byte> raw;
  std::vector<nb::bytes> compressed;

  size_t nbytes() const;
};

// Keeps the newest frames of the streams that have written lately, for all the writers of a store.
// Raw frames are large, so the others' are read from the store and decoded again.
class FrameCache {
 public:
  using Key = std::pair<uint64_t, int64_t>;  // a writer, and its number for a stream

  uint64_t new_writer() { return ++writers_; }
  std::optional<NewestFrames> take(Key key);
  void put(Key key, NewestFrames frames);
  void forget_writer(uint64_t writer);
  size_t nbytes() const { return nbytes_; }

 private:
  struct Entry {
    Key key;
    uint64_t put_at;
    NewestFrames frames;
  };
  static constexpr size_t kMaxBytes = size_t{16} << 20;

  std::list<Entry> entries_;  // oldest first
  std::map<Key, std::list<Entry>::iterator> places_;
  size_t nbytes_ = 0;
  uint64_t writers_ = 0, puts_ = 0;
};

// A compressor serves one writer. It and the cache are used with the GIL held.
class FrameCompressor {
 public:
  using Newest = NewestFrames;
  // What a write in progress holds: each stream's new `Newest`, and the compressed frames that its
  // steps point to.
  struct Write {
    std::unordered_map<int64_t, Newest> newest;
    std::vector<nb::bytes> frames;
  };

  // `encode(field, frame)` and `decode(field, compressed)` each take and return bytes.
  FrameCompressor(nb::object encode, nb::object decode, std::shared_ptr<FrameCache> cache)
      : encode_(std::move(encode)),
        decode_(std::move(decode)),
        cache_(std::move(cache)),
        writer_(cache_->new_writer()) {}
  ~FrameCompressor() { cache_->forget_writer(writer_); }
  FrameCompressor(const FrameCompressor&) = delete;

  // Points `steps` at compressed frames, which the result keeps alive. `streams` is null for a
  // restore, in which nothing depends on the steps stored before.
  Write compress(Store& store, Streams* streams, Steps& steps);
  // Keeps each stream's newest frames for the next write. Call it once the write has succeeded.
  void remember(Write write);

 private:
  Newest take_newest(const RowFormat& format, Streams* streams, int64_t stream);
  nb::bytes call(const nb::object& function, size_t field, Bytes bytes) const;

  nb::object encode_, decode_;
  std::shared_ptr<FrameCache> cache_;
  uint64_t writer_;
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
