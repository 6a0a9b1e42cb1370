// The streams of one writer. Dropping the last reference to them cuts their open episodes.
#pragma once

#include "binding/locking.hpp"
#include "store/streams.hpp"

namespace relive::binding {

class Streams {
 public:
  explicit Streams(std::shared_ptr<Store> store, StreamTable table = {})
      : store_(std::move(store)), table_(std::move(table)) {}
  ~Streams();
  Streams(const Streams&) = delete;

  Store& store() const { return *store_; }

  // These two are called under the store's lock.
  StreamTable& table() {
    // After a fork, the streams of a shared store are still the parent's.
    const uint64_t join_number = store_->processes.join_number;
    if (std::exchange(join_number_, join_number) != join_number) table_.clear();
    return table_;
  }
  void require_open() const {
    if (closed_) fail("the writer is closed");
  }

  void end_episodes(std::optional<size_t> number);
  // The id of each stream's newest step, or padding if none is stored.
  nb::object newest_ids(nb::handle numbers);
  void close() { release(check_interrupts); }

  // The fast path declines once `steps_written` reaches `pause_at`, so that Python can check the
  // steps that were collected.
  size_t steps_written = 0, pause_at = SIZE_MAX;  // guarded by the GIL

 private:
  void release(const std::function<void()>& while_waiting);

  std::shared_ptr<Store> store_;
  StreamTable table_;
  uint64_t join_number_ = 0;
  std::atomic<bool> closed_ = false;
};

}  // namespace relive::binding
