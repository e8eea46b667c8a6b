// What is known about the state of storage, and the circuit breaker that gives it up for a while.
#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ucm/health.h"

namespace ucm {

// Thread-safe.
class HealthMonitor {
 public:
  enum Activity { kProbe, kLookup, kRead, kWrite, kActivities };

  explicit HealthMonitor(const HealthOptions& options) : options_(options) {}

  // Runs `probe` at the configured interval, until Stop().
  void Watch(const std::function<Status()>& probe);
  void Stop();

  // Storage is failing while the latest attempt at any activity has failed, unless an outage has
  // ended since. Failed writes never open the breaker: a full or read-only disk still serves hits.
  void Record(Activity activity, const Status& status);
  Health Check();

  // Keeps a warning for the operator, once for each topic.
  void Notice(const std::string& topic, std::string message);
  std::vector<std::string> TakeNotices();

 private:
  void NoteProbe(const Status& status, Clock::time_point started);
  void OpenIfOverdue();
  void Open(const std::string& reason);

  const HealthOptions options_;
  std::mutex mutex_;
  std::condition_variable stop_;
  bool stopped_ = false;
  std::array<std::string, kActivities> errors_;

  std::optional<Clock::time_point> probe_started_;
  std::deque<bool> probe_failed_;
  std::deque<Clock::time_point> failures_in_a_row_;
  std::string open_reason_;  // empty while the breaker is closed
  Clock::duration cooldown_{};
  Clock::time_point cooldown_until_;
  std::optional<Clock::time_point> closed_at_;

  std::set<std::string> topics_;
  std::vector<std::string> notices_;
};

}  // namespace ucm
