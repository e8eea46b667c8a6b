// Tracks the health of a stage's storage, and runs its circuit breaker.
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

// While the breaker is open, Check() reports kStalled and the stage drops its work. Only a timely,
// successful probe after the cooldown closes the breaker. Thread-safe.
class HealthMonitor {
 public:
  enum Activity { kProbe, kLookup, kRead, kWrite, kActivities };

  explicit HealthMonitor(const HealthOptions& options) : options_(options) {}

  // Runs `probe` on the calling thread at the configured interval, until Stop().
  void Watch(const std::function<Status()>& probe);
  void Stop();

  // Records the result of an operation. Storage counts as kFailing while the latest operation of
  // any activity has failed, unless an outage has ended since. Failed writes never open the
  // breaker, because a full or read-only disk still serves hits.
  void Record(Activity activity, const Status& status);
  Health Check();

  // Queues a warning for the operator, unless one with the same topic was queued before.
  void Notice(const std::string& topic, std::string message);
  std::vector<std::string> TakeNotices();

 private:
  // These methods require mutex_.
  void NoteProbe(const Status& status, Clock::time_point started);
  void OpenIfOverdue();
  void Open(const std::string& reason);

  const HealthOptions options_;
  std::mutex mutex_;
  std::condition_variable stop_;
  // mutex_ guards all the members from here on.
  bool stopped_ = false;
  // The latest error of each activity, or "".
  std::array<std::string, kActivities> errors_;

  std::optional<Clock::time_point> probe_started_;
  std::deque<bool> probe_failed_;
  std::deque<Clock::time_point> failures_in_a_row_;
  std::string open_reason_;  // Empty while the breaker is closed.
  Clock::duration cooldown_{};
  Clock::time_point cooldown_until_;
  std::optional<Clock::time_point> closed_at_;

  std::set<std::string> topics_;
  std::vector<std::string> notices_;
};

}  // namespace ucm
