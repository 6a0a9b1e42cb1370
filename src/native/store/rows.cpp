#include "store/rows.hpp"

namespace relive {

void check_rewards(const RowFormat& format, const std::byte* rewards, size_t count) {
  const size_t width = format.reward_width();
  for (size_t entry = 0; entry < count * width; ++entry) {
    float reward;
    std::memcpy(&reward, rewards + entry * sizeof reward, sizeof reward);
    if (!std::isfinite(reward)) {
      fail<InvalidValue>("reward: expected finite values, got ", reward, " in row ", entry / width);
    }
  }
}

void check_steps(const RowFormat& format, const Steps& steps) {
  if (steps.columns.size() != format.columns.size() ||
      (steps.streams.size() != 1 && steps.streams.size() != steps.count)) {
    fail("the arrays of a write differ in length");
  }
  check_rewards(format, steps.columns[0], steps.count);
}

void reserve_rows(Store& store, StreamTable& table, const Steps& steps, size_t max_streams) {
  size_t new_streams = 0;
  size_t table_size = table.size();
  for (const int64_t stream : steps.streams) {
    const auto number = static_cast<size_t>(stream);
    if (number >= max_streams) {
      fail<InvalidValue>("stream: expected a number from 0 to ", max_streams - 1, ", got ", stream);
    }
    new_streams += !find_stream(table, number);
    table_size = std::max(table_size, number + 1);
  }
  table.resize(table_size);
  const auto any_step_has = [&](uint32_t bits) {
    return steps.ends && std::any_of(steps.ends, steps.ends + steps.count, [=](std::byte end) {
             return static_cast<uint32_t>(end) & bits;
           });
  };
  if (any_step_has(kNoNextObs | kEndsRetired)) store.drawable.activate();
  if (any_step_has(kNoNextObs)) store.sampler->expect_absent_steps();
  if (store.drawable.max_uses()) store.drawable.activate();
  store.drawable.reserve(steps.count);
  store.frame_writer.reserve(steps, store.ring.capacity());
  if (store.items) store.items->reserve(steps);
  store.index.reserve(std::min(new_streams, table_size), steps.count);
  store.ring.reserve(steps.count);
  store.sampler->reserve(steps.count);
}

}  // namespace relive
