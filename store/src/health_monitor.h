// What is known about the state of storage: its latest errors, and whether it still answers.
#pragma once

#include <array>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ucm/stage.h"

namespace ucm {

// Thread-safe.
class HealthMonitor {
 public:
  enum Activity { kProbe, kLookup, kRead, kWrite, kActivities };

  explicit HealthMonitor(Clock::duration probe_timeout) : probe_timeout_(probe_timeout) {}

  // Runs `probe` every `interval` until Stop(). Storage is stalled while a probe is overdue.
  void Watch(Clock::duration interval, const std::function<Status()>& probe);
  void Stop();

  // Storage is failing while the latest attempt at any activity has failed.
  void Record(Activity activity, const Status& status);
  Health Check();

  // Keeps a warning for the operator, once for each topic.
  void Notice(const std::string& topic, std::string message);
  std::vector<std::string> TakeNotices();

 private:
  const Clock::duration probe_timeout_;
  std::mutex mutex_;
  std::condition_variable stop_;
  bool stopped_ = false;
  std::optional<Clock::time_point> probe_started_;
  std::array<std::string, kActivities> errors_;
  std::set<std::string> topics_;
  std::vector<std::string> notices_;
};

}  // namespace ucm
