#include "checkpoint/snapshot.hpp"

#include "memory/gather.hpp"

namespace relive {
namespace {

void check(const Ring& ring, Range range) {
  if (range.first > ring.size() || range.count > ring.size() - range.first) {
    fail("the range is outside the stored steps");
  }
}

template <class T, class Read>
std::vector<T> read_slots(const Ring& ring, Range range, Read read) {
  check(ring, range);
  std::vector<T> values(range.count);
  Id id = ring.tail() + static_cast<Id>(range.first);
  for (T& value : values) value = read(ring.slot(id++));
  return values;
}

}  // namespace

FrameExporter::Part FrameExporter::next(const Store& store, size_t steps) {
  const Layout& layout = store.layout;
  const auto as_stack = [](ItemField items) {
    return FrameField{items.obs, items.next_obs, {1, 1, 1}};
  };
  const FrameField field =
      has_items(store) ? as_stack(layout.item_fields.at(field_ - layout.frame_fields.size()))
                       : layout.frame_fields[field_];
  const Ring& ring = store.ring;
  const auto rows = read_slots<const std::byte*>(ring, {steps_done_, steps},
                                                 [&](Slot slot) { return ring.row_in(slot); });
  steps_done_ += steps;
  Part part;
  for (const std::byte* row : rows) {
    const uint32_t stream = header_of(row).stream;
    newest_of_stream_.resize(std::max<size_t>(newest_of_stream_.size(), stream + size_t{1}));
    auto& known = newest_of_stream_[stream];
    for (const size_t column : {field.obs, field.next_obs}) {
      for (const FrameRef frame : store.layout.frames_in(row, column)) {
        const auto found = std::ranges::find(known, frame, &Numbered::frame);
        const bool is_new = found == known.end();
        if (is_new) part.new_frames.push_back(frame);
        part.numbers.push_back(is_new ? frames_seen_++ : found->number);
        known.push_back({frame, part.numbers.back()});
      }
    }
    known.erase(known.begin(), known.end() - static_cast<ptrdiff_t>(field.stack.frames));
  }
  return part;
}

ResumeState Snapshot::resume_state() const {
  const Ring& ring = store_.ring;
  return {.first_id = ring.tail(),
          .first_slot = ring.slot(ring.tail()),
          .steps = ring.size(),
          .sampled = store_.counters->sampled,
          .breaks = store_.counters->breaks,
          .episodes = store_.index.episodes_begun(),
          .stale_updates = store_.counters->stale_updates,
          .random = store_.draws.position().random.state(),
          .sampler_state = store_.sampler->state()};
}

ResultMemory Snapshot::column(size_t column, Range range) const {
  const Ring& ring = store_.ring;
  const Column source = store_.layout.column_at(column);
  const auto rows =
      read_slots<const std::byte*>(ring, range, [&](Slot slot) { return ring.row_in(slot); });
  ResultMemory values = allocate_result(rows.size() * source.bytes);
  gather(rows, source, values.get());
  return values;
}

std::vector<uint8_t> Snapshot::flags(Range range) const {
  return read_slots<uint8_t>(store_.ring, range, [&](Slot slot) {
    return static_cast<uint8_t>(store_.ring.header_in(slot).flags);
  });
}

std::vector<uint64_t> Snapshot::packed_priorities(Range range) const {
  const PrioritySampler& sampler = store_.require_priorities();
  return read_slots<uint64_t>(store_.ring, range, [&](Slot slot) { return sampler.packed(slot); });
}

std::vector<uint32_t> Snapshot::streams(Range range) {
  return read_slots<uint32_t>(store_.ring, range, [&](Slot slot) {
    const uint32_t stream = store_.ring.header_in(slot).stream;
    if (stream >= numbers_.size()) numbers_.resize(stream + size_t{1});
    if (!numbers_[stream]) numbers_[stream] = ++streams_seen_;
    return numbers_[stream] - 1;
  });
}

}  // namespace relive
