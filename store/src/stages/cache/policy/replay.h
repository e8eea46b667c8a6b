// Simulates a cache on a trace of requests, without moving any bytes.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "ucm/cache_policy.h"

namespace ucm {

// Each request is the list of its blocks' ids, in order of depth.
using Trace = std::vector<std::vector<uint64_t>>;

// A callback that periodically receives the number of finished requests. It may throw.
using Progress = std::function<void(size_t)>;

// Both functions return the number of block uses that hit. A block hits only if all blocks before
// it in the request hit too. `capacity` is in blocks, and is enforced between requests.
//
// Each request saves chunks of `chunk_blocks` blocks, and a tail where it ends.
size_t Replay(const Trace& trace, size_t capacity, CachePolicy& policy, size_t chunk_blocks = 1,
              const Progress& progress = {});
// Belady's algorithm on single blocks, which no policy for chunks can beat. It evicts the block
// whose next use is furthest away, and among those the deepest.
size_t ReplayOptimal(const Trace& trace, size_t capacity, const Progress& progress = {});

}  // namespace ucm
