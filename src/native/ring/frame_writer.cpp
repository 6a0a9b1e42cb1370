#include "ring/frame_writer.hpp"

namespace relive {

FrameWriter::FrameWriter(const Layout& layout, FrameLog& log) : layout_(layout), log_(log) {
  for (const auto& [obs, next_obs, stack] : layout_.frame_fields) {
    logged_.resize(logged_.size() + 2 * stack.frames);
    if (stack.outer > 1) separated_.resize(std::max(separated_.size(), 2 * stack.bytes()));
  }
  frames_.resize(logged_.size());
}

// It allows for no frame being shared.
void FrameWriter::reserve(const Steps& steps) {
  if (layout_.frame_fields.empty()) return;
  size_t bytes = 0;
  for (const FrameField& field : layout_.frame_fields) {
    for (const size_t column : {field.obs, field.next_obs}) {
      if (steps.columns[column]) {
        if (layout_.compressed) fail("this store takes compressed frames only");
        bytes += steps.count * field.stack.bytes();
        continue;
      }
      const auto& frames = steps.frames.at(column);
      if (frames.size() != steps.count * field.stack.frames) fail("a stack lacks frames");
      const size_t longest = layout_.max_frame_bytes(field);
      for (const Bytes frame : frames) {
        if (frame.size() > longest || frame.size() < (layout_.compressed ? 1 : longest)) {
          fail("a frame can't have ", frame.size(), " bytes");
        }
        bytes += frame.size();
      }
    }
  }
  log_.reserve(bytes);
}

bool FrameWriter::log(const Steps& steps, size_t row, Id id, const std::byte* previous) {
  bool continues = true;
  FrameRef* out = logged_.data();
  for (const auto& [obs, next_obs, stack] : layout_.frame_fields) {
    size_t half = 0;
    for (const size_t column : {obs, next_obs}) {
      Bytes* frames = &frames_[half * stack.frames];
      if (const std::byte* values = steps.columns[column]) {
        std::byte* spare = stack.outer > 1 ? &separated_[half * stack.bytes()] : nullptr;
        split_frames(stack, values + row * stack.bytes(), spare, frames);
      } else {
        std::copy_n(&steps.frames[column][row * stack.frames], stack.frames, frames);
      }
      ++half;
    }
    const auto before =
        previous ? layout_.frames_in(previous, next_obs) : std::span<const FrameRef>();
    continues &= log_.add(id, {frames_.data(), 2 * stack.frames}, before, out);
    out += 2 * stack.frames;
  }
  return continues;
}

void FrameWriter::write_references(std::byte* row) const {
  const FrameRef* frames = logged_.data();
  for (const auto& [obs, next_obs, stack] : layout_.frame_fields) {
    for (const size_t column : {obs, next_obs}) {
      std::memcpy(row + layout_.columns[column].offset, frames, stack.frames * sizeof(FrameRef));
      frames += stack.frames;
    }
  }
}

void FrameWriter::release(const std::byte* row) {
  for (const FrameField& field : layout_.frame_fields) {
    log_.release(layout_.frames_in(row, field.obs));
    log_.release(layout_.frames_in(row, field.next_obs));
  }
}

}  // namespace relive
