#include "stages/health_monitor.h"

#include <algorithm>
#include <utility>

namespace ucm {

void HealthMonitor::Watch(const std::function<Status()>& probe) {
  std::unique_lock lock(mutex_);
  do {
    const auto started = *(probe_started_ = Clock::now());
    lock.unlock();
    const Status status = probe();
    lock.lock();
    NoteProbe(status, started);
  } while (!stop_.wait_for(lock, options_.probe_interval, [this] { return stopped_; }));
}

void HealthMonitor::Stop() {
  std::lock_guard lock(mutex_);
  stopped_ = true;
  stop_.notify_all();
}

void HealthMonitor::Record(Activity activity, const Status& status) {
  const bool failed = status.outcome == Outcome::kFailed;
  std::lock_guard lock(mutex_);
  errors_[activity] = failed ? status.error : "";
  // Only a probe closes the breaker, so the breaker must not open when probes are off.
  if (activity == kWrite || options_.passive_failures == 0 ||
      options_.probe_interval == Clock::duration::zero()) {
    return;
  }
  if (!failed) return failures_in_a_row_.clear();
  failures_in_a_row_.push_back(Clock::now());
  if (failures_in_a_row_.size() < options_.passive_failures) return;
  if (Clock::now() - failures_in_a_row_.front() <= options_.passive_window) Open(status.error);
  failures_in_a_row_.pop_front();
}

Health HealthMonitor::Check() {
  std::lock_guard lock(mutex_);
  OpenIfOverdue();
  if (!open_reason_.empty()) return {Health::State::kStalled, open_reason_};
  for (const std::string& error : errors_) {
    if (!error.empty()) return {Health::State::kFailing, error};
  }
  return {};
}

void HealthMonitor::NoteProbe(const Status& status, Clock::time_point started) {
  OpenIfOverdue();
  const bool in_time = Clock::now() - started <= options_.probe_timeout;
  probe_started_.reset();
  // When probes recover, all errors from the outage are cleared. An idle server would otherwise
  // report them for ever, since it runs no operation that replaces them.
  if (status.ok() && !errors_[kProbe].empty()) errors_ = {};
  errors_[kProbe] = status.error;

  if (open_reason_.empty()) {
    probe_failed_.push_back(!status.ok());
    if (probe_failed_.size() > options_.probe_window) probe_failed_.pop_front();
    const auto failures = static_cast<size_t>(std::ranges::count(probe_failed_, true));
    if (!status.ok() && failures >= options_.probe_failures) Open(status.error);
  } else if (status.ok() && in_time && started >= cooldown_until_) {
    open_reason_.clear();
    probe_failed_.clear();
    failures_in_a_row_.clear();
    closed_at_ = Clock::now();
  }
}

void HealthMonitor::OpenIfOverdue() {
  if (probe_started_ && Clock::now() - *probe_started_ > options_.probe_timeout) {
    Open("storage is not answering");
  }
}

void HealthMonitor::Open(const std::string& reason) {
  if (!open_reason_.empty()) return;
  const bool reopened_soon = closed_at_ && Clock::now() - *closed_at_ < options_.stable_after;
  const auto longer = std::chrono::duration_cast<Clock::duration>(cooldown_ * options_.backoff);
  cooldown_ = std::min(reopened_soon ? longer : options_.initial_cooldown, options_.max_cooldown);
  cooldown_until_ = Clock::now() + cooldown_;
  open_reason_ = reason.empty() ? "storage is failing" : reason;
}

void HealthMonitor::Notice(const std::string& topic, std::string message) {
  std::lock_guard lock(mutex_);
  if (topics_.insert(topic).second) notices_.push_back(std::move(message));
}

std::vector<std::string> HealthMonitor::TakeNotices() {
  std::lock_guard lock(mutex_);
  return std::exchange(notices_, {});
}

}  // namespace ucm
