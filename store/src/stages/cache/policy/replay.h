// Runs a trace of requests through a cache that holds no bytes.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "ucm/cache_policy.h"

namespace ucm {

// Each request is its chain of blocks.
using Trace = std::vector<std::vector<uint64_t>>;

// Is given the number of requests that are done, now and then. It may throw.
using Progress = std::function<void(size_t)>;

// Both return the block uses that hit, where a block counts only if all before it hit too. The
// capacity is in blocks, and holds between requests.
size_t Replay(const Trace& trace, size_t capacity, CachePolicy& policy,
              const Progress& progress = {});
// Knows the future: evicts the block whose next use is furthest off, and the deepest of those.
size_t ReplayOptimal(const Trace& trace, size_t capacity, const Progress& progress = {});

}  // namespace ucm
