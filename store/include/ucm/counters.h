// The metrics of one stage since it started. ucm_adapt.store.StageStats says what each one means.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "ucm/save_delay.h"
#include "ucm/task.h"

namespace ucm {

// Thread-safe. A stage counts a block before it settles the block, so a caller that sees an outcome
// also sees its count.
struct Counters {
  using Count = std::atomic<uint64_t>;

  Count lookup_blocks, lookup_hits;
  Count loaded_blocks, loaded_bytes;
  Count dumped_blocks, dumped_bytes;
  Count damaged_blocks, errors;
  Count used_bytes, capacity_bytes;
  Count stalled;
  // Only the Posix stage has these. ucm_adapt.store.CollectorStats says what they mean.
  Count evicted_files, evicted_bytes, expired_files;
  Count limit_bytes, disk_limit_bytes;
  SaveDelay save_delay;

  void CountDump(size_t blocks, size_t bytes) {
    dumped_blocks += blocks;
    dumped_bytes += bytes;
  }

  void CountFault(const Status& status, size_t blocks = 1) {
    if (status.outcome == Outcome::kDamaged) damaged_blocks += blocks;
    errors += status.outcome == Outcome::kFailed;
  }
};

// The keys are "cache", "mooncake" and "posix".
using CountersByStage = std::map<std::string, std::shared_ptr<const Counters>>;

}  // namespace ucm
