// Runs the Posix stage's lookups, one file at a time, on threads that all lookups share.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "core/thread_pool.h"
#include "ucm/posix_stage.h"

namespace ucm {

// A free thread always serves the lookup that has asked about the fewest files so far. So a short
// lookup waits for no long one, however many there are. Thread-safe.
class Finder {
 public:
  // Asks storage about one file. It must not throw.
  using FindFile = std::function<Status(const Address&, bool fresh)>;

  Finder(const PosixOptions& options, Counters& counters, FindFile find);

  // Queues the lookup, or drops it if the queue is full. `owner` keeps this object and all that
  // `find` uses alive, because a thread that is stuck on a mount outlives the stage.
  void Lookup(const std::shared_ptr<void>& owner, std::shared_ptr<Task> task, Query query);
  void Stop();

 private:
  struct Job;
  struct File;
  struct Answer;

  bool StartThreads(const std::shared_ptr<void>& owner, size_t count);
  void Serve(const std::shared_ptr<void>& owner);
  Answer Ask(Job& job, const File& file);
  // These three methods require mutex_.
  void Record(Job& job, const File& file, const Answer& answer);
  void Reschedule(const std::shared_ptr<Job>& job);
  size_t ReserveThreads();

  const size_t max_threads_;
  const size_t max_jobs_;
  Counters& counters_;
  const FindFile find_;
  std::mutex mutex_;

  // Guarded by mutex_:
  // The jobs that have a file to ask about, by the files that they have asked about and then by
  // age.
  std::map<std::pair<size_t, size_t>, std::shared_ptr<Job>> ready_;
  size_t arrivals_ = 0;
  size_t threads_ = 0;         // Those that serve, or are about to.
  size_t starting_ = 0;        // Those that are about to.
  Clock::duration latency_{};  // A moving average over the latest files.
  bool stopped_ = false;

  ThreadPool pool_;
};

}  // namespace ucm
