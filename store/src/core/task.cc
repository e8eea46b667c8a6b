#include "ucm/task.h"

#include <algorithm>

namespace ucm {

// Holds a task's mutex. If a block was settled meanwhile, it calls back after releasing the mutex.
class Task::Lock : public std::unique_lock<std::mutex> {
 public:
  explicit Lock(Task& task) : unique_lock(task.mutex_), task_(task), pending_(task.pending_) {}
  ~Lock() {
    if (task_.pending_ == pending_ || !task_.on_settled_) return;
    unlock();
    task_.on_settled_(task_);
  }

 private:
  Task& task_;
  const size_t pending_;
};

Task::Task(size_t blocks, Clock::duration timeout, OnLoss on_loss)
    : started_(Clock::now()),
      deadline_(started_ + timeout),
      on_loss_(std::move(on_loss)),
      outcomes_(blocks, Outcome::kPending),
      released_(blocks),
      pending_(blocks),
      unreleased_(blocks),
      finished_(started_) {}

bool Task::Done() {
  Lock lock(*this);
  ApplyDeadline();
  return DoneLocked();
}

bool Task::Released() {
  Lock lock(*this);
  ApplyDeadline();
  return unreleased_ == 0 && copying_ == 0 && stalled_.empty();
}

std::vector<size_t> Task::Stalled() {
  Lock lock(*this);
  std::set<size_t> blocks;
  for (const Extent copy : stalled_) {
    for (size_t block = copy.first; block < copy.end(); ++block) blocks.insert(block);
  }
  return {blocks.begin(), blocks.end()};
}

bool Task::Wait(Clock::time_point until) {
  Lock lock(*this);
  const auto done = [this] { return DoneLocked(); };
  if (done_.wait_until(lock, std::min(until, deadline_), done)) return true;
  ApplyDeadline();
  return pending_ == 0 && done_.wait_until(lock, until, done);
}

void Task::Cancel() {
  Lock lock(*this);
  ApplyDeadline();
  GiveUp(Outcome::kCancelled);
}

std::vector<Outcome> Task::Outcomes() {
  Lock lock(*this);
  ApplyDeadline();
  return outcomes_;
}

std::pair<size_t, Outcome> Task::Prefix() {
  Lock lock(*this);
  ApplyDeadline();
  while (leading_ok_ < outcomes_.size() && outcomes_[leading_ok_] == Outcome::kOk) ++leading_ok_;
  return {leading_ok_, leading_ok_ < outcomes_.size() ? outcomes_[leading_ok_] : Outcome::kOk};
}

std::string Task::Error() {
  Lock lock(*this);
  ApplyDeadline();
  return error_;
}

Clock::duration Task::Elapsed() {
  Lock lock(*this);
  ApplyDeadline();
  return (DoneLocked() ? finished_ : Clock::now()) - started_;
}

bool Task::Pending(size_t block) {
  Lock lock(*this);
  ApplyDeadline();
  return outcomes_[block] == Outcome::kPending;
}

size_t Task::PendingBlocks() {
  Lock lock(*this);
  ApplyDeadline();
  return pending_;
}

bool Task::BeginCopy(Extent blocks) {
  Lock lock(*this);
  ApplyDeadline();
  if (outcomes_[blocks.first] != Outcome::kPending) return false;
  ++copying_;
  return true;
}

void Task::StallCopy(Extent blocks, const Status& status) {
  Lock lock(*this);
  --copying_;
  stalled_.insert(blocks);
  SettleLocked(blocks.first, blocks.end(), status.outcome, status.error);
  AnnounceIfDone();
}

void Task::EndCopy(Extent blocks, const Status& status) {
  Lock lock(*this);
  --copying_;
  if (!status.ok()) SettleLocked(blocks.first, blocks.end(), status.outcome, status.error);
  AnnounceIfDone();
}

void Task::EndStalledCopy(Extent blocks) {
  Lock lock(*this);
  stalled_.erase(stalled_.find(blocks));
}

void Task::Release(Extent blocks) {
  Lock lock(*this);
  for (size_t block = blocks.first; block < blocks.end(); ++block) ReleaseLocked(block);
}

void Task::Settle(Extent blocks, const Status& status) {
  Lock lock(*this);
  ApplyDeadline();
  SettleLocked(blocks.first, blocks.end(), status.outcome, status.error);
}

void Task::Settle(size_t block, Outcome outcome, std::string_view error) {
  Lock lock(*this);
  ApplyDeadline();
  SettleLocked(block, block + 1, outcome, error);
}

void Task::SettleFrom(size_t first, Outcome outcome, std::string_view error) {
  Lock lock(*this);
  ApplyDeadline();
  SettleLocked(first, outcomes_.size(), outcome, error);
}

void Task::SettleWhere(const std::vector<bool>& blocks, Outcome outcome) {
  Lock lock(*this);
  ApplyDeadline();
  for (size_t block = 0; block < blocks.size(); ++block) {
    if (blocks[block]) SettleLocked(block, block + 1, outcome, {});
  }
}

void Task::Presume(size_t blocks) {
  Lock lock(*this);
  presumed_ = blocks;
}

void Task::GiveUp(Outcome outcome) {
  SettleLocked(0, presumed_, Outcome::kOk, {});
  SettleLocked(presumed_, outcomes_.size(), outcome, {});
}

void Task::ApplyDeadline() {
  if (pending_ > 0 && Clock::now() >= deadline_) GiveUp(Outcome::kExpired);
}

void Task::SettleLocked(size_t first, size_t end, Outcome outcome, std::string_view error) {
  const size_t before = pending_;
  for (size_t block = first; block < end && pending_ > 0; ++block) {
    if (outcomes_[block] != Outcome::kPending) continue;
    outcomes_[block] = outcome;
    --pending_;
    ReleaseLocked(block);
  }
  if (pending_ == before) return;
  const bool is_loss = on_loss_ && outcome != Outcome::kOk;
  std::string message = is_loss ? on_loss_(outcome, error) : std::string(error);
  if (error_.empty()) error_ = std::move(message);
  AnnounceIfDone();
}

void Task::ReleaseLocked(size_t block) {
  if (released_[block]) return;
  released_[block] = true;
  --unreleased_;
}

void Task::AnnounceIfDone() {
  if (!DoneLocked()) return;
  finished_ = std::min(Clock::now(), deadline_);
  done_.notify_all();
}

void TaskList::Add(const std::shared_ptr<Task>& task) {
  std::lock_guard lock(mutex_);
  if (tasks_.size() >= prune_at_) {
    std::erase_if(tasks_, [](const auto& each) { return each.expired(); });
    prune_at_ = 2 * tasks_.size() + 64;
  }
  tasks_.push_back(task);
}

std::vector<std::shared_ptr<Task>> TaskList::Take() {
  std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Task>> alive;
  for (const auto& each : tasks_) {
    if (auto task = each.lock()) alive.push_back(std::move(task));
  }
  tasks_.clear();
  return alive;
}

}  // namespace ucm
