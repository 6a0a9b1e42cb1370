#include "ring/frame_writer.hpp"

#include <numeric>
#include <unordered_map>
#include <utility>

namespace relive {

FrameWriter::FrameWriter(const RowFormat& format, FrameLog& log) : format_(format), log_(log) {
  for (const auto& [obs, next_obs, stack] : format_.frame_fields) {
    logged_.resize(logged_.size() + 2 * stack.frames);
    if (stack.outer > 1) separated_.resize(std::max(separated_.size(), 2 * stack.bytes()));
  }
  frames_.resize(logged_.size());
}

void FrameWriter::reserve(const Steps& steps, size_t capacity) {
  if (format_.frame_fields.empty()) return;
  size_t bytes = 0;
  for (const FrameField& field : format_.frame_fields) {
    for (const size_t column : {field.obs, field.next_obs}) {
      if (steps.columns[column]) {
        if (format_.compressed) fail("this store takes compressed frames only");
        bytes += steps.count * field.stack.bytes();
        continue;
      }
      const auto& frames = steps.frames.at(column);
      if (frames.size() != steps.count * field.stack.frames) fail("a stack lacks frames");
      const size_t longest = format_.max_frame_bytes(field);
      for (const Bytes frame : frames) {
        if (frame.size() > longest || frame.size() < (format_.compressed ? 1 : longest)) {
          fail("a frame can't have ", frame.size(), " bytes");
        }
        bytes += frame.size();
      }
    }
  }
  // `bytes` is enough even if no frame is shared. If that is a lot of memory, find a tighter bound.
  const size_t slack = std::max(size_t{8} << 20, log_.nbytes() / 8);
  log_.reserve(bytes <= slack ? bytes : std::min(bytes, bound_new_bytes(steps, capacity)));
}

// An upper bound on the bytes that the steps add to the log. It counts every frame, except those
// that equal the frame that `FrameLog::add` compares them with first.
size_t FrameWriter::bound_new_bytes(const Steps& steps, size_t capacity) const {
  // For each row, how far back its stream's previous row is in this write, or 0 if there is none.
  std::vector<size_t> gaps(steps.count);
  std::unordered_map<int64_t, size_t> last_rows;
  for (size_t row = 0; row < steps.count; ++row) {
    size_t& last = last_rows.try_emplace(entry_for(steps.streams, row), row).first->second;
    gaps[row] = row - std::exchange(last, row);
  }
  // With so few rows for each stream, too few frames are shared to be worth comparing.
  if (2 * last_rows.size() > steps.count) return SIZE_MAX;

  std::vector<size_t> totals(steps.count + 1);
  for (const FrameField& field : format_.frame_fields) {
    const StackShape& stack = field.stack;  // Xcode 15 can't capture a structured binding
    const size_t obs = field.obs, next_obs = field.next_obs, depth = stack.frames;
    std::vector<Bytes> frames(3 * depth);  // the last `next_obs`, `obs` and `next_obs`
    std::vector<std::byte> spare(stack.outer > 1 ? 3 * stack.bytes() : 0);
    const auto find = [&](size_t part, size_t column, size_t row) {
      std::byte* room = spare.empty() ? nullptr : &spare[part * stack.bytes()];
      find_frames(steps, column, row, stack, room, &frames[part * depth]);
    };
    for (size_t row = 0; row < steps.count; ++row) {
      // Count on sharing only if the stream's rows are so close together that a frame passes
      // through the whole stack before it is too old to be shared.
      const bool follows = gaps[row] > 0 && gaps[row] * (depth + 1) <= log_.max_age();
      if (follows) find(0, next_obs, row - gaps[row]);
      find(1, obs, row);
      find(2, next_obs, row);
      for (size_t index = 0; index < depth; ++index) {
        const Bytes in_obs = frames[depth + index], in_next_obs = frames[2 * depth + index];
        if (!(follows && same_bytes(in_obs, frames[index]))) totals[row + 1] += in_obs.size();
        if (index + 1 == depth || !same_bytes(in_next_obs, frames[depth + index + 1])) {
          totals[row + 1] += in_next_obs.size();
        }
      }
    }
  }
  // A write that is longer than the ring evicts its own first rows and reuses their blocks. So only
  // the largest total over a window of rows has to fit.
  std::partial_sum(totals.begin(), totals.end(), totals.begin());
  const size_t window = std::min(steps.count, capacity + log_.max_age() + 2);
  size_t bytes = 0;
  for (size_t end = window; end <= steps.count; ++end) {
    bytes = std::max(bytes, totals[end] - totals[end - window]);
  }
  return bytes + 2 * log_.block_bytes();
}

bool FrameWriter::log(const Steps& steps, size_t row, Id id, const std::byte* previous) {
  bool continues = true;
  LogRef* out = logged_.data();
  for (const auto& [obs, next_obs, stack] : format_.frame_fields) {
    size_t half = 0;
    for (const size_t column : {obs, next_obs}) {
      std::byte* spare = stack.outer > 1 ? &separated_[half * stack.bytes()] : nullptr;
      find_frames(steps, column, row, stack, spare, &frames_[half * stack.frames]);
      ++half;
    }
    const auto before = previous ? format_.refs_in(previous, next_obs) : std::span<const LogRef>();
    continues &= log_.add(id, {frames_.data(), 2 * stack.frames}, before, out);
    out += 2 * stack.frames;
  }
  return continues;
}

void FrameWriter::write_references(std::byte* row) const {
  const LogRef* frames = logged_.data();
  for (const auto& [obs, next_obs, stack] : format_.frame_fields) {
    for (const size_t column : {obs, next_obs}) {
      std::memcpy(row + format_.columns[column].offset, frames, stack.frames * sizeof(LogRef));
      frames += stack.frames;
    }
  }
}

void FrameWriter::release(const std::byte* row) {
  for (const FrameField& field : format_.frame_fields) {
    log_.release(format_.refs_in(row, field.obs));
    log_.release(format_.refs_in(row, field.next_obs));
  }
}

}  // namespace relive
