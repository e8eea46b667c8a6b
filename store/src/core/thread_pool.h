// A bounded thread pool that tolerates jobs which never return, such as a read on a stuck mount.
#pragma once

#include <functional>
#include <memory>
#include <string>

namespace ucm {

// Thread-safe. Threads are started on demand, up to `max_threads`.
class ThreadPool {
 public:
  ThreadPool(std::string name, size_t max_threads, size_t max_queued);
  ~ThreadPool() { Stop(); }

  // Queues the job. Returns false if the queue is full, the pool has stopped, or no thread can be
  // started. The job must not throw. It must own everything that it uses, because it can outlive
  // the pool. `weight` is how much of `max_queued` the job takes, and only the last job may overrun
  // that.
  //
  // Jobs start in order, except that a later job with a smaller `may_be_overtaken_by` can go first.
  // That ends once the pool has started this much weight since the job was submitted. If each
  // load's jobs pass the load's whole weight, a short load overtakes a long one, equal loads keep
  // their order, and no load starves.
  [[nodiscard]] bool Submit(std::function<void()> job, size_t weight = 1,
                            size_t may_be_overtaken_by = 0);

  // Discards the queued jobs and joins the threads. If a job is still running after 200 ms, the
  // threads are detached instead.
  void Stop();

 private:
  struct State;
  const std::shared_ptr<State> state_;
};

}  // namespace ucm
