#include "base/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

#include "platform/thread.hpp"

namespace relive {
namespace {

constexpr size_t kPartBytes = size_t{128} << 10;
constexpr size_t kMaxThreads = 4;  // about as many as memory can feed

// One batch's work, in parts. Any free thread takes the next part, so a helper that wakes late, or
// never, delays nothing.
struct Job {
  const std::function<void(size_t, size_t)>& work;
  const size_t count, part;
  std::atomic<size_t> next = 0, helpers_inside = 0;
  std::atomic_flag has_failed = {};
  std::exception_ptr error = {};

  void take_parts() noexcept {
    try {
      for (size_t begin; (begin = next.fetch_add(part)) < count;) {
        work(begin, std::min(begin + part, count));
      }
    } catch (...) {
      if (!has_failed.test_and_set()) error = std::current_exception();
    }
  }
};

// How many threads a job may use. It is read for each job, since a forked worker may set
// OMP_NUM_THREADS or its processor affinity afterwards.
size_t thread_limit() {
  size_t limit = kMaxThreads;
  if (const char* text = std::getenv("OMP_NUM_THREADS")) {
    std::from_chars(text, text + std::strlen(text), limit);
  }
  return limit <= 1 ? 1 : std::min({limit, kMaxThreads, platform::usable_processors()});
}

// The helper threads, which sleep between jobs and serve one caller at a time. They are stopped
// before a fork, so that neither process is left with threads that it doesn't expect.
class Helpers {
 public:
  // Never destroyed: a daemon thread may still be drawing at exit.
  static Helpers& get() {
    static Helpers* const instance = [] {
      const auto resume = [] { get().is_taken_.clear(); };
      auto* helpers = new Helpers;
      platform::on_fork([] { get().take_and_stop(); }, resume, resume);
      return helpers;
    }();
    return *instance;
  }

  void run(Job& job, size_t wanted) {
    if (wanted == 0 || is_taken_.test_and_set()) return job.take_parts();
    start(wanted);
    post(&job, wanted);
    for (size_t helper = 0; helper < wanted; ++helper) posted_.notify_one();
    job.take_parts();
    post(nullptr, 0);
    while (job.helpers_inside > 0) std::this_thread::yield();  // for less than a part's time
    is_taken_.clear();
  }

 private:
  void start(size_t count) noexcept {
    try {
      while (threads_.size() < count) threads_.emplace_back([this] { serve(); });
    } catch (const std::exception&) {  // the system has no thread to spare, and the job needs none
    }
  }

  void post(Job* job, size_t places) {
    const std::lock_guard guard(mutex_);
    job_ = job;
    places_ = places;
  }

  void serve() {
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      posted_.wait(lock, [this] { return places_ > 0 || is_stopping_; });
      if (is_stopping_) return;
      Job& job = *job_;
      --places_;
      ++job.helpers_inside;
      lock.unlock();
      job.take_parts();
      --job.helpers_inside;
    }
  }

  void take_and_stop() {
    while (is_taken_.test_and_set()) std::this_thread::yield();
    {
      const std::lock_guard guard(mutex_);
      is_stopping_ = true;
    }
    posted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
    is_stopping_ = false;
  }

  std::atomic_flag is_taken_ = {};  // by a caller, or for a fork. It guards `threads_`
  std::vector<std::thread> threads_;
  std::mutex mutex_;  // guards the members below
  std::condition_variable posted_;
  Job* job_ = nullptr;
  size_t places_ = 0;  // how many more helpers may join `job_`
  bool is_stopping_ = false;
};

// Made when the module loads. If the first job made it, a fork in the middle of that would leave
// the child waiting for ever.
Helpers& helpers = Helpers::get();

}  // namespace

void share_parts(size_t count, size_t item_bytes, const std::function<void(size_t, size_t)>& work) {
  const size_t threads = std::min(thread_limit(), count * item_bytes / (kMinSharedBytes / 2));
  if (threads <= 1) return work(0, count);
  Job job{work, count, std::max<size_t>(1, kPartBytes / item_bytes)};
  helpers.run(job, threads - 1);
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace relive
