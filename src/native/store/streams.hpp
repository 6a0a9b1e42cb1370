// A writer's streams. Each writer numbers its own from 0, and the episode index knows them all.
#pragma once

#include "store/store.hpp"

namespace relive {

// For each of a writer's numbers, the stream in the episode index, or 0 if it isn't open yet.
using StreamTable = std::vector<uint32_t>;

inline uint32_t find_stream(const StreamTable& table, size_t number) {
  return number < table.size() ? table[number] : 0;
}

// The episode index's stream for a writer's `number`, opened if need be. `reserve_rows` must have
// made room for it.
inline uint32_t find_or_open_stream(Store& store, StreamTable& table, int64_t number) {
  uint32_t& stream = table[static_cast<size_t>(number)];
  if (!stream) stream = store.index.open_stream(store.processes.this_process());
  return stream;
}

// Ends the episode of the writer's stream `number` or, with no number, of all its streams.
inline void end_episodes(Store& store, const StreamTable& table, std::optional<size_t> number) {
  if (number) {
    if (const uint32_t stream = find_stream(table, *number)) store.index.end_episode(stream);
    return;
  }
  for (const uint32_t stream : table) {
    if (stream) store.index.end_episode(stream);
  }
}

inline void release_streams(Store& store, StreamTable& table) {
  for (const uint32_t stream : table) {
    if (stream) store.index.release_stream(stream);
  }
  table.clear();
}

}  // namespace relive
