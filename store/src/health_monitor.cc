#include "health_monitor.h"

#include <utility>

namespace ucm {

void HealthMonitor::Watch(Clock::duration interval, const std::function<Status()>& probe) {
  std::unique_lock lock(mutex_);
  do {
    probe_started_ = Clock::now();
    lock.unlock();
    Record(kProbe, probe());
    lock.lock();
    probe_started_.reset();
  } while (!stop_.wait_for(lock, interval, [this] { return stopped_; }));
}

void HealthMonitor::Stop() {
  std::lock_guard lock(mutex_);
  stopped_ = true;
  stop_.notify_all();
}

void HealthMonitor::Record(Activity activity, const Status& status) {
  std::lock_guard lock(mutex_);
  errors_[activity] = status.outcome == Outcome::kFailed ? status.error : "";
}

Health HealthMonitor::Check() {
  std::lock_guard lock(mutex_);
  if (probe_started_ && Clock::now() - *probe_started_ > probe_timeout_) {
    return {Health::State::kStalled, "storage is not answering"};
  }
  for (const std::string& error : errors_) {
    if (!error.empty()) return {Health::State::kFailing, error};
  }
  return {};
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
