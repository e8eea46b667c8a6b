// Blocks in a Mooncake cluster, in front of another stage or alone.
#pragma once

#include <memory>

#include "ucm/remote.h"
#include "ucm/stage.h"

namespace ucm {

struct MooncakeOptions {
  size_t relay_threads;      // from the next stage, and as many again to it
  size_t max_queued_blocks;  // in each queue
  size_t buffer_bytes;       // half for reads and half for writes
  HealthOptions health;
};

// It writes through to `next`, which may be null, and fills from it. Either serves while the other
// is out, and a dump succeeds if either takes it.
std::unique_ptr<Stage> NewMooncakeStage(const MooncakeOptions& options,
                                        std::shared_ptr<Remote> remote,
                                        std::unique_ptr<Stage> next);

}  // namespace ucm
