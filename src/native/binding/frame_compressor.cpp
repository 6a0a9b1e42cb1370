#include "binding/frame_compressor.hpp"

#include <nanobind/stl/shared_ptr.h>

#include "binding/locking.hpp"
#include "store/rows.hpp"

namespace relive::binding {
namespace {

// The index of an earlier frame that equals `frames[index]`, or `index` if none is found. `frames`
// has three stacks: the stream's last `next_obs`, whose frames are empty if there is none, then
// `obs`, and then `next_obs`.
size_t find_equal(std::span<const Bytes> frames, size_t index) {
  const size_t depth = frames.size() / 3;
  const size_t likely = index < 2 * depth ? index - depth : index - depth + 1;
  if (likely < index && same_bytes(frames[likely], frames[index])) return likely;
  for (size_t other = index; other-- > index - std::min(index, kMaxCandidates);) {
    if (same_bytes(frames[other], frames[index])) return other;
  }
  return index;
}

}  // namespace

size_t NewestFrames::nbytes() const {
  size_t total = raw.size() + 256;  // and roughly what the cache needs for an entry
  for (const nb::bytes& frame : compressed) total += frame.size();
  return total;
}

std::optional<NewestFrames> FrameCache::take(Key key) {
  const auto place = places_.extract(key);
  if (!place) return std::nullopt;
  NewestFrames frames = std::move(place.mapped()->frames);
  entries_.erase(place.mapped());
  nbytes_ -= frames.nbytes();
  return frames;
}

// Only idle streams make room. If any stream did, more streams than fit, writing in turn, would
// each lose their frames just before they need them.
void FrameCache::put(Key key, NewestFrames frames) {
  take(key);
  const auto is_full = [&] { return !entries_.empty() && nbytes_ + frames.nbytes() > kMaxBytes; };
  ++puts_;
  while (is_full() && puts_ - entries_.front().put_at > 16 * entries_.size()) {
    take(entries_.front().key);
  }
  if (is_full()) return;
  nbytes_ += frames.nbytes();
  places_[key] = entries_.insert(entries_.end(), {key, puts_, std::move(frames)});
}

void FrameCache::forget_writer(uint64_t writer) {
  for (auto place = places_.lower_bound({writer, INT64_MIN});
       place != places_.end() && place->first.first == writer;) {
    take((place++)->first);
  }
}

FrameCompressor::Write FrameCompressor::compress(Store& store, Streams* streams, Steps& steps) {
  const RowFormat& format = store.format;
  check_steps(format, steps);  // so that a refused write leaves the codec alone
  std::vector<std::vector<Bytes>> columns(format.columns.size());
  std::vector<Bytes> raw;
  std::vector<nb::bytes> compressed;
  std::vector<std::byte> spare;
  Write write;
  for (const FrameField& field : format.frame_fields) {
    if (!steps.columns[field.obs] || !steps.columns[field.next_obs]) fail("expected whole stacks");
  }

  for (size_t row = 0; row < steps.count; ++row) {
    const int64_t stream = entry_for(steps.streams, row);
    const auto [entry, is_new] = write.newest.try_emplace(stream);
    Newest& newest = entry->second;
    if (is_new) newest = take_newest(format, streams, stream);
    const bool has_previous = !newest.raw.empty();

    size_t first_frame = 0, first_byte = 0;  // of this field, in `newest`
    for (size_t number = 0; number < format.frame_fields.size(); ++number) {
      const auto& [obs, next_obs, stack] = format.frame_fields[number];
      const size_t depth = stack.frames, frame_bytes = stack.frame_bytes();
      if (!has_previous) {
        newest.raw.resize(first_byte + stack.bytes());
        newest.compressed.resize(first_frame + depth);
      }
      raw.assign(3 * depth, {});
      compressed.resize(3 * depth);
      for (size_t index = 0; has_previous && index < depth; ++index) {
        raw[index] = {&newest.raw[first_byte + index * frame_bytes], frame_bytes};
        compressed[index] = newest.compressed[first_frame + index];
      }
      spare.resize(stack.outer > 1 ? 2 * stack.bytes() : 0);
      find_frames(steps, obs, row, stack, spare.data(), &raw[depth]);
      find_frames(steps, next_obs, row, stack, spare.data() + spare.size() / 2, &raw[2 * depth]);

      for (size_t index = depth; index < 3 * depth; ++index) {
        const size_t equal = find_equal(raw, index);
        compressed[index] = equal < index ? compressed[equal] : call(encode_, number, raw[index]);
        write.frames.push_back(compressed[index]);
        columns[index < 2 * depth ? obs : next_obs].push_back(view_of(compressed[index]));
      }
      for (size_t index = 0; index < depth; ++index) {
        std::memcpy(&newest.raw[first_byte + index * frame_bytes], raw[2 * depth + index].data(),
                    frame_bytes);
        newest.compressed[first_frame + index] = compressed[2 * depth + index];
      }
      first_frame += depth;
      first_byte += stack.bytes();
    }
  }
  for (const FrameField& field : format.frame_fields) {
    steps.columns[field.obs] = steps.columns[field.next_obs] = nullptr;
  }
  steps.frames = std::move(columns);
  return write;
}

// A stream's newest frames, from the cache or else from the store. They are removed from the cache,
// where they would be wrong if the write then failed or was interrupted.
FrameCompressor::Newest FrameCompressor::take_newest(const RowFormat& format, Streams* streams,
                                                     int64_t stream) {
  if (auto cached = cache_->take({writer_, stream})) return *std::move(cached);
  if (!streams) return {};
  Store& store = streams->store();
  std::vector<std::pair<size_t, std::vector<std::byte>>> stored;
  with_lock(store, Gil::kKeep, [&] {
    const uint32_t open = find_stream(streams->table(), static_cast<size_t>(stream));
    const std::byte* row = open ? newest_row(store, open) : nullptr;
    if (!row || header_of(row).flags & kIsLast) return;
    for (size_t field = 0; field < format.frame_fields.size(); ++field) {
      for (const LogRef frame : format.refs_in(row, format.frame_fields[field].next_obs)) {
        const Bytes bytes = store.frames.read(frame);
        stored.emplace_back(field, std::vector(bytes.begin(), bytes.end()));
      }
    }
  });
  Newest newest;
  for (const auto& [field, bytes] : stored) {
    const nb::bytes frame = call(decode_, field, bytes);
    if (frame.size() != format.frame_fields[field].stack.frame_bytes())
      fail("a frame's size is off");
    newest.raw.insert(newest.raw.end(), view_of(frame).begin(), view_of(frame).end());
    newest.compressed.emplace_back(bytes.data(), bytes.size());
  }
  return newest;
}

void FrameCompressor::remember(Write write) {
  for (auto& [stream, newest] : write.newest) cache_->put({writer_, stream}, std::move(newest));
}

nb::bytes FrameCompressor::call(const nb::object& function, size_t field, Bytes bytes) const {
  const nb::object result =
      call_unless_exiting(function, nb::int_(field), nb::bytes(bytes.data(), bytes.size()));
  if (!result.is_valid()) throw nb::python_error();
  if (!nb::isinstance<nb::bytes>(result)) fail("the codec must return bytes");
  // A copy, since zstandard's result keeps the room of a whole raw frame.
  const auto frame = nb::borrow<nb::bytes>(result);
  return nb::bytes(frame.data(), frame.size());
}

void bind_compressor(nb::module_& module) {
  nb::class_<FrameCache>(module, "FrameCache")
      .def(nb::init<>())
      .def_prop_ro("nbytes", &FrameCache::nbytes);
  nb::class_<FrameCompressor>(module, "FrameCompressor")
      .def(nb::init<nb::object, nb::object, std::shared_ptr<FrameCache>>());
}

}  // namespace relive::binding
