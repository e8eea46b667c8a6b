// The collector's slow work: surveys, eviction and expiry sweeps.
//
// The work goes in rounds of a few thousand file operations, so eviction continues during a survey.
// Two evictors at once do no harm. Both take the oldest files first, and each counts a file that
// the other has removed as freed.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>

#include "stages/posix/capacity/spot_check.h"
#include "stages/posix/capacity/timing.h"

namespace ucm::capacity {

// One thread calls Run(), and any thread may call the other methods.
class Evictor {
 public:
  struct Orders {
    std::optional<double> limit_bytes;  // Empty if no process has a capacity.
    Clock::duration max_age{};          // Zero if no process has one.
    bool is_quiet = true;               // Whether nobody has written for the lease's timeout.
  };
  // Returns the running total of the tallied bytes. With `true`, it adds the files that this
  // process is writing.
  using ReadTallies = std::function<double(bool with_unfinished)>;

  // `on_progress` is called after each round that has changed the ledger.
  Evictor(StoredFiles& files, Ledger& ledger, const Timing& timing, ReadTallies tallied,
          std::function<void()> on_progress);

  // Works whenever the orders call for it, until Stop(). Throws std::bad_alloc.
  void Run();
  void Stop();
  void Give(const Orders& orders);
  // Returns whether the store is too large, and no file is left that can be removed.
  bool IsBlocked() const { return is_blocked_; }

 private:
  void StartSurveyIfDue(const Orders& orders);
  void StartSurvey(std::optional<int64_t> expire_before_ns = {});
  void ContinueSurvey();
  // Returns the number of chunks that it found.
  size_t Record(std::span<const size_t> fans, std::optional<int64_t> expire_before_ns);
  // Returns whether it did any work.
  bool Evict(double limit_bytes);
  void OnOutOfCandidates();

  StoredFiles& files_;
  Ledger& ledger_;
  const Timing& timing_;
  const ReadTallies tallied_;
  const std::function<void()> on_progress_;
  std::atomic<bool> is_blocked_ = false;

  // Only the thread in Run() uses these members.
  SpotCheck spot_check_;
  std::vector<size_t> order_;  // All fans, in random order.
  size_t surveyed_ = kFans;    // The position in `order_`. No survey is running at its end.
  size_t chunks_per_directory_;
  std::optional<int64_t> expire_before_ns_;
  const Clock::time_point started_at_ = Clock::now();
  std::optional<Clock::time_point> surveyed_at_, swept_at_;
  Clock::time_point checked_at_;
  Clock::time_point failures_forgotten_at_ = started_at_;
  double tallied_at_survey_ = 0;
  double racing_bytes_ = 0;     // What was written to fans while this survey listed them.
  bool has_freed_ = false;      // Whether eviction has freed anything since the last survey began.
  bool was_fruitless_ = false;  // Whether the candidates last ran out with nothing freed.
  bool had_writes_during_survey_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;

  // Guarded by mutex_:
  Orders orders_;
  bool has_news_ = false, is_stopped_ = false;
};

}  // namespace ucm::capacity
