// Runs the Posix stage's lookups.
#pragma once

#include <functional>
#include <memory>

#include "core/thread_pool.h"
#include "ucm/posix_stage.h"

namespace ucm {

// Thread-safe.
class Finder {
 public:
  // Asks storage about one file. It must not throw.
  using FindFile = std::function<Status(const Address&, bool fresh)>;

  Finder(const PosixOptions& options, Counters& counters, FindFile find);

  // Queues the lookup, or drops it if the queue is full. `owner` keeps this object and all that
  // `find` uses alive, because a thread that is stuck on a mount outlives the stage.
  void Lookup(std::shared_ptr<void> owner, std::shared_ptr<Task> task, Query query);
  void Stop() { pool_.Stop(); }

 private:
  struct Job;

  bool Queue(const std::shared_ptr<Job>& job);
  void Run(const std::shared_ptr<Job>& job);

  const size_t max_threads_;
  Counters& counters_;
  const FindFile find_;
  ThreadPool pool_;
};

}  // namespace ucm
