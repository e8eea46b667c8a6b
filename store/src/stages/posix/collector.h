// A process's part in keeping the stored files within the capacity, and in removing expired ones.
//
// Every process with a capacity or a maximum age tallies what it writes, and reads the lease file.
// The one that holds the lease is the collector: it adds up the tallies, evicts, and reports in
// that file how much room is left. The others write only their share of that room. If the reports
// stop, one of them takes the lease over. docs/architecture.md has the whole picture.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

#include "stages/posix/capacity/lease.h"
#include "stages/posix/capacity/term.h"
#include "stages/recency.h"

namespace ucm {

// The permission to write one file, or the reason why there is none.
class Admission {
 public:
  Admission(capacity::Allowance& allowance, size_t bytes, Status status)
      : allowance_(status.ok() ? &allowance : nullptr), bytes_(bytes), status_(std::move(status)) {}
  Admission(const Admission&) = delete;
  ~Admission() { End({Outcome::kCancelled}, 0); }

  const Status& status() const { return status_; }
  // Reports how the write ended, and the size of the file if it was stored.
  void End(const Status& written, size_t stored_bytes);

 private:
  capacity::Allowance* allowance_;  // Null once the write has ended.
  const size_t bytes_;
  const Status status_;
};

// Thread-safe.
class Collector {
 public:
  Collector(const PosixOptions& options, FileSystem& files, Recency& recency, HealthMonitor& health,
            Counters& counters);

  // Returns the loops that have to run, each on a thread of its own. They end after Stop().
  std::vector<std::function<void()>> Loops();
  void Stop();

  // Waits until this process may write a file of that size. The status is kCancelled once `wanted`
  // is false, and kFailed if the collector cannot make room.
  Admission Admit(size_t bytes, const std::function<bool()>& wanted);

 private:
  void RunLease();
  void RunTerms();
  void WatchForOtherCapacities();

  void Tick();
  bool PublishTally(const capacity::Tally& tally);
  void Lead(const capacity::Tally& tally);
  bool MayClaim();
  void HandOverIfBlocked(const capacity::Report& report);
  void Leave();
  void GiveUpLease();
  void EndTerm();
  void Heed(const capacity::Report& report);
  void WarnOfOtherCapacity(const capacity::Report& report);
  Clock::duration Pause();
  capacity::Tally OwnTally();
  void Wake();
  // Returns false if Stop() has ended the wait.
  bool Sleep(Clock::duration time);

  const PosixOptions& options_;
  Recency& recency_;
  HealthMonitor& health_;
  Counters& counters_;
  const uint64_t id_;
  const capacity::Timing timing_;
  const capacity::SharedDirectory directory_;
  capacity::Allowance allowance_;

  // Only the thread that reads the lease uses these members.
  capacity::Lease lease_;
  capacity::TallyFile tally_file_;
  Clock::time_point tally_due_;
  int tally_error_ = 0;
  std::optional<capacity::Report> fresh_report_;  // The last one that was seen to be new.
  bool is_lease_moving_ = false;
  Clock::duration backoff_;                         // The pause while a writer waits.
  std::optional<Clock::time_point> free_since_;     // Set while the lease is free.
  std::optional<Clock::time_point> blocked_since_;  // Set while the evictor is blocked.
  std::optional<Clock::time_point> handed_over_at_;
  Clock::duration hand_over_after_ = timing_.lease_timeout;

  std::mutex mutex_;
  std::condition_variable demand_, term_changed_;

  // Guarded by mutex_:
  bool is_stopped_ = false;
  // Set while this process is the collector. The thread that reads the lease is the only one to
  // change it, and so reads it without the lock.
  std::shared_ptr<capacity::Term> term_;
  bool is_evicting_ = false;  // Whether the evictor of some term is still running.
};

}  // namespace ucm
