// Task is the handle of one lookup, load or dump. It holds the deadline, and an outcome for each
// block.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ucm/address.h"

namespace ucm {

using Clock = std::chrono::steady_clock;

// A task does not notify anyone when it expires. So code that waits on a task's behalf takes a
// `wanted` callback, and polls it at this interval.
inline constexpr std::chrono::milliseconds kRecheck{20};

enum class Outcome : uint8_t {
  kPending,
  kOk,         // The block is present, or was loaded or stored.
  kMissing,    // The block is not stored.
  kDamaged,    // The block failed verification, and was removed.
  kFailed,     // Storage or the device reported an error.
  kExpired,    // The task's deadline passed.
  kDropped,    // Not tried: a queue was full, or storage stalled.
  kCancelled,  // The caller cancelled the task.
};

// An outcome, with a message if the operator needs to know the cause.
struct Status {
  Outcome outcome = Outcome::kOk;
  std::string error{};
  int error_number = 0;  // The errno, if a file operation failed.

  bool ok() const { return outcome == Outcome::kOk; }
};

// Every method is thread-safe.
//
// To settle a block is to set its outcome, which happens once: later attempts are ignored. The
// deadline needs no timer, because the next call on the task applies it. Only a copy touches the
// caller's memory, and no copy begins for a settled block. So I/O that returns late can never write
// to slots that the engine has reused.
class Task {
 public:
  // Is given the outcome and message of blocks that are settled as anything but kOk, and returns
  // the message to keep. It runs under the task's lock, so it must not call the task.
  using OnLoss = std::function<std::string(Outcome, std::string_view error)>;

  Task(size_t blocks, Clock::duration timeout, OnLoss on_loss = {});

  // Methods for the caller of the store.

  // Returns whether every block is settled and no copy is running, apart from stalled copies.
  bool Done();
  // Returns whether the store has finished with the caller's slots. A dump releases them once they
  // are copied out, which is before the blocks are written.
  bool Released();
  // Returns the blocks whose copy has passed its deadline. They have failed, but the device may
  // still touch their slots.
  std::vector<size_t> Stalled();
  // Waits until the task is done or the time `until` has come, and returns Done().
  bool Wait(Clock::time_point until = Clock::time_point::max());
  void Cancel();
  std::vector<Outcome> Outcomes();
  // Returns the number of leading blocks that are kOk, and the outcome of the block after them,
  // which is kOk if there is none.
  std::pair<size_t, Outcome> Prefix();
  // Returns the message of the first block that was settled with one, or "".
  std::string Error();
  // Returns the time from submission until the task was done, or until now if it is not.
  Clock::duration Elapsed();

  // Methods for stages.

  bool Pending(size_t block);
  size_t PendingBlocks();
  // Registers a running copy, or returns false if the blocks are already settled. They must always
  // be settled together, and can have several copies at once. After true, the stage must call
  // EndCopy() when the copy ends, or else StallCopy() and later EndStalledCopy().
  bool BeginCopy(Extent blocks);
  // In StallCopy() and EndCopy(), a status that is not kOk settles the blocks.
  void StallCopy(Extent blocks, const Status& status);
  void EndCopy(Extent blocks, const Status& status);
  void EndStalledCopy(Extent blocks);
  // Records that no further copy of these blocks will begin. Settling a block does that too.
  void Release(Extent blocks);
  void Settle(Extent blocks, const Status& status);
  void Settle(size_t block, Outcome outcome, std::string_view error = {});
  // Settles every pending block from the index `first` on.
  void SettleFrom(size_t first, Outcome outcome, std::string_view error = {});
  void SettleWhere(const std::vector<bool>& blocks, Outcome outcome);
  // If the task expires or is cancelled, its first `blocks` blocks end as kOk all the same. A later
  // call can take that back. This method never calls back.
  void Presume(size_t blocks);
  // Makes every method that settles a block call `callback` before it returns, with no lock of the
  // task held. Several threads may be in the callback at once, and Wait() may repeat a call. Call
  // this once, before a stage gets the task.
  void OnSettled(std::function<void(Task&)> callback) { on_settled_ = std::move(callback); }

 private:
  class Lock;

  // These methods require mutex_.
  void GiveUp(Outcome outcome);
  void ApplyDeadline();
  void SettleLocked(size_t first, size_t end, Outcome outcome, std::string_view error);
  void ReleaseLocked(size_t block);
  bool DoneLocked() const { return pending_ == 0 && copying_ == 0; }
  void AnnounceIfDone();

  const Clock::time_point started_;
  const Clock::time_point deadline_;
  const OnLoss on_loss_;
  std::function<void(Task&)> on_settled_;
  std::mutex mutex_;
  std::condition_variable done_;

  // Guarded by mutex_:
  std::vector<Outcome> outcomes_;
  std::vector<bool> released_;
  size_t pending_;
  size_t unreleased_;
  size_t copying_ = 0;
  size_t leading_ok_ = 0;  // Prefix() goes on from here.
  size_t presumed_ = 0;
  std::multiset<Extent> stalled_;
  Clock::time_point finished_;
  std::string error_;
};

// A list of the tasks that may have to be ended early. It holds weak references. Thread-safe.
class TaskList {
 public:
  void Add(const std::shared_ptr<Task>& task);
  // Empties the list, and returns the tasks that are still alive.
  std::vector<std::shared_ptr<Task>> Take();

 private:
  std::mutex mutex_;

  // Guarded by mutex_:
  std::vector<std::weak_ptr<Task>> tasks_;
  size_t prune_at_ = 0;
};

}  // namespace ucm
