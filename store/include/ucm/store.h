// The entry point of the native store. Store validates a request, gives it a Task with a deadline,
// and passes it to the first stage of the pipeline.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ucm/stage.h"

namespace ucm {

class StageGate;

class LostSaves;

// Thread-safe. Only Close() and the destructor wait for tasks, and they never wait for stuck
// storage or a stalled copy. A malformed request throws std::invalid_argument, and a request after
// Close() throws std::logic_error.
class Store {
 public:
  explicit Store(std::unique_ptr<Stage> stage);
  ~Store() { Close(Clock::duration::zero()); }

  // Sets up the buffers for this memory now. Without this call, the first transfer does so.
  void Prepare(const Memory& memory);
  std::shared_ptr<Task> Lookup(Query query, Clock::duration timeout);
  // The task has an outcome for each block, and keeps what it has found if it is late.
  std::shared_ptr<Task> LookupPrefix(PrefixQuery query, Clock::duration timeout);
  std::shared_ptr<Task> Load(Transfer transfer, Clock::duration timeout);
  std::shared_ptr<Task> Dump(Transfer transfer, Clock::duration timeout);
  void Touch(const Usage& usage);
  // The state is also kFailing for a few seconds after a save was lost to a deadline or a full
  // queue.
  Health CheckHealth();
  std::vector<std::string> TakeNotices();
  // This method takes no lock, and still works after Close().
  const CountersByStage& counters() const { return counters_; }

  // These three methods throw std::logic_error unless the first stage is a MemoryTier.
  std::shared_ptr<Task> Prefetch(Transfer transfer, Clock::duration timeout);
  void ClearMemoryTier();
  std::vector<MemoryTier::Change> TakeMemoryTierChanges();

  // Waits up to `drain` for the unfinished tasks, and cancels those that remain. It does not wait
  // while storage is stalled.
  void Close(Clock::duration drain);

 private:
  // These four methods require mutex_.
  Stage& OpenStage();
  void PrepareLocked(const Memory& memory);
  MemoryTier& Tier();
  std::shared_ptr<Task> NewTask(size_t blocks, Clock::duration timeout, Task::OnLoss on_loss = {});

  const CountersByStage counters_;
  const std::shared_ptr<LostSaves> lost_saves_;
  const std::shared_ptr<StageGate> gate_;
  std::mutex mutex_;

  // Guarded by mutex_:
  std::unique_ptr<Stage> stage_;
  std::vector<std::shared_ptr<Device>> devices_;  // Kept for their notices.

  // Thread-safe by itself, so Close() can drain it without mutex_.
  TaskList tasks_;
};

}  // namespace ucm
