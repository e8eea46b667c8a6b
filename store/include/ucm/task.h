// One batch of blocks on its way through the store. Every method is thread-safe.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace ucm {

using Clock = std::chrono::steady_clock;

// Tasks expire without telling anyone, so a stage that waits on their behalf looks this often.
inline constexpr std::chrono::milliseconds kRecheck{20};

enum class Outcome : uint8_t {
  kPending,
  kOk,         // present, loaded or stored
  kMissing,    // not stored
  kDamaged,    // failed verification, and was removed
  kFailed,     // storage reported an error
  kExpired,    // the deadline passed
  kDropped,    // never tried: a queue was full, or storage was not answering
  kCancelled,  // withdrawn by the caller
};

// An outcome, with its reason where the operator needs one.
struct Status {
  Outcome outcome = Outcome::kOk;
  std::string error{};

  bool ok() const { return outcome == Outcome::kOk; }
};

// A block's outcome is set once. The deadline needs no timer: whoever looks at the task next
// applies it. Since only a copy touches the caller's memory, and none begins for a settled block,
// I/O that returns late has nowhere to land.
class Task {
 public:
  Task(size_t blocks, Clock::duration timeout);

  // The caller's side.

  // Every block has its outcome, and no copy is running but those that have stalled.
  bool Done();
  // The caller's memory will not be touched again. A dump gets here before it is written.
  bool Released();
  // The blocks whose copy is past its deadline, and may yet touch their slots. They have failed.
  std::vector<size_t> Stalled();
  // Returns Done(), having waited for it no longer than until `until`.
  bool Wait(Clock::time_point until = Clock::time_point::max());
  void Cancel();
  std::vector<Outcome> Outcomes();
  // Why the first damaged, failed or dropped block was so.
  std::string Error();
  // From submission until done, or until now.
  Clock::duration Elapsed();

  // A stage's side.

  bool Pending(size_t block);
  size_t PendingBlocks();
  // False if the block is settled. Otherwise EndCopy() has to follow, unless the device hangs.
  bool BeginCopy(size_t block);
  // A failure in either settles the block.
  void StallCopy(size_t block, const Status& status);
  void EndCopy(size_t block, const Status& status);
  void Settle(size_t block, Outcome outcome, std::string_view error = {});
  // Settles the pending blocks from `first` on.
  void SettleFrom(size_t first, Outcome outcome, std::string_view error = {});
  void SettleWhere(const std::vector<bool>& blocks, Outcome outcome);

 private:
  void ApplyDeadline();
  void SettleLocked(size_t first, size_t end, Outcome outcome, std::string_view error);
  void Release(size_t block);
  bool DoneLocked() const { return pending_ == 0 && copying_ == 0; }
  void AnnounceIfDone();

  const Clock::time_point started_;
  const Clock::time_point deadline_;
  std::mutex mutex_;
  std::condition_variable done_;
  std::vector<Outcome> outcomes_;
  std::vector<bool> released_;
  size_t pending_;
  size_t unreleased_;
  size_t copying_ = 0;
  std::set<size_t> stalled_;
  Clock::time_point finished_;
  std::string error_;
};

// Tasks that may have to be ended early. It does not keep them alive.
class TaskList {
 public:
  void Add(const std::shared_ptr<Task>& task);
  std::vector<std::shared_ptr<Task>> Take();

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Task>> tasks_;
  size_t prune_at_ = 0;
};

}  // namespace ucm
