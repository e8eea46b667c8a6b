// One process's time as the collector, from taking the lease until losing it.
#pragma once

#include <atomic>

#include "stages/posix/capacity/allowance.h"
#include "stages/posix/capacity/evictor.h"
#include "stages/posix/capacity/space_limit.h"
#include "stages/posix/capacity/tallies.h"
#include "ucm/posix_stage.h"

namespace ucm::capacity {

// One thread calls Review(), which is quick, and another runs the evictor. So reports go on during
// a long survey.
class Term {
 public:
  struct Context {
    const PosixOptions& options;
    const Timing& timing;
    const SharedDirectory& directory;
    Allowance& allowance;
    HealthMonitor& health;
    Counters& counters;
    std::function<void()> on_demand;  // Is called when pause() has become shorter.
  };

  // `previous` is the last report of the collector before, if it was seen to be running.
  // `peak_bytes` is from the last report of any age.
  Term(const Context& context, const std::optional<Report>& previous, uint64_t peak_bytes);

  // Reads the tallies and the free space, and gives the evictor its orders. Returns the next
  // report, without its holder and counter.
  Report Review(const Tally& own);
  // The time until the next review is due. It is shorter the faster the store fills.
  Clock::duration pause() const;

  Evictor& evictor() { return evictor_; }
  bool IsStuck() const { return files_.IsStuck(context_.timing.dead_after); }

 private:
  double FreeBytes();
  double Room(const Report& report, double free_bytes, double written_bytes);
  void AdjustPause(const Census& census, double written_bytes, double limit_bytes);

  const Context context_;
  TallyReader tallies_;
  std::atomic<double> others_bytes_ = 0;
  std::atomic<bool> has_news_ = false;  // Whether the ledger has changed since the last review.
  StoredFiles files_;
  Ledger ledger_;
  Evictor evictor_;
  SpaceLimit space_limit_;
  // The running totals at the last review.
  double tallied_bytes_, evicted_bytes_;
  double credit_bytes_ = 0;  // What writers may add to a store that is far above its limit.
  Clock::duration pause_;
};

}  // namespace ucm::capacity
