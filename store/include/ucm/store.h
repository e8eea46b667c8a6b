// The front of a pipeline: checks requests, gives them deadlines, and shuts down.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ucm/stage.h"

namespace ucm {

// Thread-safe. Only Close() and the destructor wait, and never for stuck storage or a stalled
// copy. A malformed request throws std::invalid_argument, and use after Close() throws
// std::logic_error.
class Store {
 public:
  explicit Store(std::unique_ptr<Stage> stage)
      : counters_(stage->ListCounters()), stage_(std::move(stage)) {}
  ~Store() { Close(Clock::duration::zero()); }

  // Optional: does ahead of time what the first transfer with this memory would.
  void Prepare(const Memory& memory);
  std::shared_ptr<Task> Lookup(Query query, Clock::duration timeout);
  std::shared_ptr<Task> Load(Transfer transfer, Clock::duration timeout);
  std::shared_ptr<Task> Dump(Transfer transfer, Clock::duration timeout);
  void Touch(const Partition& partition, const std::vector<Hash>& hashes, Use use);
  Health CheckHealth();
  std::vector<std::string> TakeNotices();
  // Takes no lock, and outlasts Close().
  const CountersByStage& counters() const { return counters_; }

  // These three throw std::logic_error unless the first stage is a MemoryTier.
  std::shared_ptr<Task> Prefetch(Transfer transfer, Clock::duration timeout);
  void ClearMemoryTier();
  std::vector<MemoryTier::Change> TakeMemoryTierChanges();

  // Gives unfinished tasks `drain` to finish, and cancels the rest.
  void Close(Clock::duration drain);

 private:
  Stage& OpenStage();
  void PrepareLocked(const Memory& memory);
  MemoryTier& Tier();
  std::shared_ptr<Task> NewTask(size_t blocks, Clock::duration timeout);

  const CountersByStage counters_;
  std::mutex mutex_;
  std::unique_ptr<Stage> stage_;
  std::vector<std::shared_ptr<Device>> devices_;  // for their notices
  TaskList tasks_;
};

}  // namespace ucm
