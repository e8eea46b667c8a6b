// The Cache stage: the memory tier, which keeps blocks in host memory, alone or in front of another
// stage.
#pragma once

#include <memory>

#include "ucm/cache_policy.h"
#include "ucm/stage.h"

namespace ucm {

struct CacheOptions {
  size_t capacity_bytes;
  // The threads that start copies to the engine. As many again start copies from it.
  size_t copy_threads;
  // The threads that load from the next stage. As many again write to it.
  size_t transfer_threads;
  // The limit of each thread pool's queue. Blocks beyond it end as kDropped.
  size_t max_queued_blocks;
  // A block leaves the tier once it has been unused for this long. Zero means no limit.
  Clock::duration max_age{};
};

// The returned stage is also a MemoryTier. Both dumps and loads fill it, and it writes through to
// `next`, which may be null. Throws std::invalid_argument if a thread count or the queue size is
// zero.
std::unique_ptr<Stage> NewCacheStage(const CacheOptions& options, std::unique_ptr<Stage> next,
                                     std::unique_ptr<CachePolicy> policy = NewLruPolicy());

}  // namespace ucm
