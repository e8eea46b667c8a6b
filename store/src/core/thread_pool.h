// Threads that run jobs in order of arrival, and that may never come back from one.
#pragma once

#include <functional>
#include <memory>
#include <string>

namespace ucm {

// Thread-safe. Threads start as the work needs them.
class ThreadPool {
 public:
  ThreadPool(std::string name, size_t max_threads, size_t max_queued);
  ~ThreadPool() { Stop(); }

  // Returns false if the queue is full, the pool has stopped, or no thread can be started.
  // The job must not throw, and must own what it uses: it can outlive the pool.
  [[nodiscard]] bool Submit(std::function<void()> job);

  // Discards queued jobs and joins the threads, but leaves behind any that are stuck in a job.
  void Stop();

 private:
  struct State;
  const std::shared_ptr<State> state_;
};

}  // namespace ucm
