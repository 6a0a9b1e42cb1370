// Which uses this process's draws have counted, for as long as somebody may want them back.
#pragma once

#include <memory>
#include <vector>

#include "platform/thread.hpp"
#include "ring/ring.hpp"

namespace relive {

class UseLog {
 public:
  // The draws that one thread has made since `watch`. Several watches may share a draw, which is
  // emptied when its uses are given back, so that happens only once.
  struct Watch {
    uintptr_t thread;
    std::vector<std::shared_ptr<std::vector<Id>>> draws;
  };

  std::shared_ptr<Watch> watch() {
    std::erase_if(watches_, [](const auto& watch) { return watch.expired(); });
    auto watch = std::make_shared<Watch>(Watch{platform::thread_id(), {}});
    watches_.push_back(watch);
    return watch;
  }

  void record(const std::vector<Id>& ids) {
    std::shared_ptr<std::vector<Id>> draw;
    for (const auto& entry : watches_) {
      const auto watch = entry.lock();
      if (!watch || watch->thread != platform::thread_id()) continue;
      if (!draw) draw = std::make_shared<std::vector<Id>>(ids);
      watch->draws.push_back(draw);
    }
  }

 private:
  std::vector<std::weak_ptr<Watch>> watches_;
};

}  // namespace relive
