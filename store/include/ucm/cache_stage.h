// Blocks in host memory, in front of another stage or alone.
#pragma once

#include <memory>

#include "ucm/cache_policy.h"
#include "ucm/stage.h"

namespace ucm {

struct CacheOptions {
  size_t capacity_bytes;
  size_t copy_threads;
  size_t transfer_threads;  // to and from the next stage
  size_t max_queued_blocks;
  Clock::duration max_age{};  // since a block's last use; zero: no limit
};

// The result is also a MemoryTier. It fills on dumps and loads, and writes through to `next`,
// which may be null.
std::unique_ptr<Stage> NewCacheStage(const CacheOptions& options, std::unique_ptr<Stage> next,
                                     std::unique_ptr<CachePolicy> policy = NewLruPolicy());

}  // namespace ucm
