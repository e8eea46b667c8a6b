// Bounds what one process writes ahead of the collector's reports.
//
// Each report says how much room is left for all processes together. A process may have its share
// of that room outstanding: written, or being written, and not yet counted by a report. If reports
// stop, nothing more is counted, so the process stops when it has used its last share.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "stages/posix/capacity/report.h"
#include "stages/posix/capacity/timing.h"
#include "ucm/counters.h"

namespace ucm::capacity {

// Thread-safe.
class Allowance {
 public:
  struct State {
    uint64_t written_bytes = 0, writing_bytes = 0;
    uint64_t counted_bytes = 0;  // The written bytes that a report has counted.
    uint64_t refusals = 0;
    size_t waiters = 0;
    bool is_known = false;  // Whether a report has counted this process.
  };

  // With a capacity of 0, writes are tallied but never wait. `on_demand` is called, without a lock,
  // when a report is needed sooner than before.
  Allowance(uint64_t capacity_bytes, const Timing& timing, SaveDelay& delay,
            std::function<void()> on_demand);

  // Waits until the bytes may be written, and then returns kOk, after which End() must follow.
  // Returns kCancelled once `wanted` is false, or kFailed if the collector cannot make room.
  Status Begin(size_t bytes, const std::function<bool()>& wanted);
  void End(size_t begun_bytes, size_t stored_bytes, bool was_refused);

  // Notes that a tally with these bytes was published, and that the lease then had this counter.
  void OnTallied(uint64_t written_bytes, uint64_t counter);
  // Takes a fresh report of another process.
  void OnReport(const Report& report);
  // Takes this process's own report, which has counted these bytes.
  void OnOwnReport(const Report& report, uint64_t written_bytes);
  // Sets the error that keeps this process's tally from the collector, or kOk. With kFailed, a
  // write that does not fit fails at once, and with kPending it waits.
  void SetTrouble(Status trouble);

  State state();

 private:
  struct UncountedTally {
    uint64_t written_bytes;
    uint64_t counted_by;  // The counter of the first report that is sure to count them.
    Clock::time_point time;
  };

  // These methods require mutex_.
  void Count(uint64_t written_bytes, Clock::time_point tallied_at);
  void Take(const Report& report);
  uint64_t Share() const;
  uint64_t Outstanding() const;
  bool Fits(size_t bytes) const;
  Status Obstacle() const;

  const uint64_t capacity_bytes_;
  const Timing& timing_;
  SaveDelay& delay_;
  const std::function<void()> on_demand_;
  std::mutex mutex_;
  std::condition_variable changed_;

  // Guarded by mutex_:
  State state_;
  std::deque<UncountedTally> uncounted_;
  std::optional<Clock::time_point> active_at_;  // When the latest counted write was tallied.
  std::optional<Report> report_;
  Clock::time_point reported_at_;
  uint64_t share_bytes_;
  Status trouble_;
};

}  // namespace ucm::capacity
