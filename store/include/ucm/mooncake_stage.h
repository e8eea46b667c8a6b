// The Mooncake stage, which keeps blocks in a Mooncake cluster, alone or in front of another stage.
#pragma once

#include <memory>

#include "ucm/remote.h"
#include "ucm/stage.h"

namespace ucm {

struct MooncakeOptions {
  // The threads that load from the next stage. As many again write to it.
  size_t relay_threads;
  // The limit of each queue. Blocks beyond it end as kDropped.
  size_t max_queued_blocks;
  // Half of these bytes buffer reads, and half buffer writes.
  size_t buffer_bytes;
  HealthOptions health;
};

// The stage writes through to `next`, which may be null, and refills Mooncake from it after a miss.
// Either stage serves requests during an outage of the other, and a dump succeeds if either stores
// the block. Throws std::invalid_argument if the thread count or the queue size is zero.
std::unique_ptr<Stage> NewMooncakeStage(const MooncakeOptions& options,
                                        std::shared_ptr<Remote> remote,
                                        std::unique_ptr<Stage> next);

}  // namespace ucm
