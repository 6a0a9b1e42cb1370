#include "views/row_copier.hpp"

#include "base/parallel.hpp"

namespace relive {

void RowCopier::add_column(size_t column, size_t target) {
  const FrameField* field = format_->frame_field_of(column);
  if (!field) return add_bytes(format_->column_at(column), target);
  stacks_.push_back({column, field->stack, target});
  bytes_per_row_ += field->stack.bytes();
  add_run(format_->columns[column]);
}

void RowCopier::add_bytes(Column column, size_t target) {
  fields_.push_back({column.offset, column.bytes, target});
  bytes_per_row_ += column.bytes;
  add_run(column);
}

// Runs with less than a cache line between them become one.
void RowCopier::add_run(Column column) {
  runs_.push_back({column.offset, std::min(column.bytes, kMaxPrefetched)});
  std::ranges::sort(runs_, {}, &Column::offset);
  size_t last = 0;
  for (const auto [offset, bytes] : std::span(runs_).subspan(1)) {
    if (Column& run = runs_[last]; offset < run.offset + run.bytes + kCacheLine) {
      run.bytes = std::max(run.bytes, offset + bytes - run.offset);
    } else {
      runs_[++last] = {offset, bytes};
    }
  }
  runs_.resize(last + 1);
}

void RowCopier::point_at(std::span<std::byte* const> targets) {
  for (Field& field : fields_) field.out = targets[field.target];
  for (Stack& stack : stacks_) stack.out = targets[stack.target];
}

// A lone frame may be as short as a row, and then its copy would mostly wait. Asking for those of a
// whole group at once is faster than asking for each between the copies.
void RowCopier::prefetch_frames(std::span<const std::byte* const> rows) const {
  for (const Stack& stack : stacks_) {
    if (stack.shape.frames > 1) continue;
    for (const std::byte* row : rows) {
      if (!row) continue;
      const Bytes frame = frames_->read(format_->refs_in(row, stack.column)[0]);
      prefetch(frame.data(), std::min(frame.size(), 2 * kMaxPrefetched));
    }
  }
}

// The way to copy a field is chosen once for the group.
void RowCopier::copy_group(std::span<const std::byte* const> rows, size_t index) const {
  for (const Field field : fields_) {
    with_copier(field.bytes, [=](auto copy) {
      std::byte* out = field.out + index * field.bytes;
      for (const std::byte* row : rows) {
        if (row) {
          copy(out, row + field.offset, field.bytes);
        } else {
          std::memset(out, 0, field.bytes);
        }
        out += field.bytes;
      }
    });
  }
  if (stacks_.empty()) return;
  for (const std::byte* row : rows) copy_stacks(row, index++);
}

// Copies all the stacks of one row together. They share most of their frames, so the first stack
// brings those into the cache for the others.
void RowCopier::copy_stacks(const std::byte* row, size_t index) const {
  for (const Stack& stack : stacks_) {
    std::byte* const out = stack.out + index * stack.shape.bytes();
    if (!row) {
      std::memset(out, 0, stack.shape.bytes());
      continue;
    }
    const std::span<const LogRef> references = format_->refs_in(row, stack.column);
    if (references.size() == 1) {
      std::memcpy(out, frames_->read(references[0]).data(), stack.shape.bytes());
      continue;
    }
    thread_local std::vector<Bytes> frames;
    frames.resize(references.size());
    std::ranges::transform(references, frames.begin(),
                           [&](LogRef frame) { return frames_->read(frame); });
    join_frames(stack.shape, frames.data(), out);
  }
}

void RowCopier::copy_rows(const Ring& ring, std::span<const Id> ids) const {
  for_each_part(ids.size(), bytes_per_row_, [&](size_t begin, size_t end) {
    copy_and_visit(ring.row_lookup(), ids.data(), begin, end, [](size_t, const std::byte*) {});
  });
}

}  // namespace relive
