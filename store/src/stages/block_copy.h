// One block's copy between the engine's memory and a stage's buffer.
#pragma once

#include <functional>

#include "stages/buffer_pool.h"
#include "ucm/stage.h"

namespace ucm {

struct Block;

// A block's bytes in a stage's buffer. A copy that stalls can outlive everything else.
struct BlockBuffer {
  std::shared_ptr<void> stage;  // owns the buffer's pool, and so is released after it
  std::shared_ptr<const void> buffer;
  std::byte* data;                      // where the block's parts lie back to back, or would
  std::span<const Segment> segments{};  // where they lie instead, if in more than one place
};

// Waits for the engine's compute, and hands the copy to the device. If it succeeds in time, `then`
// runs, on any thread. A failure of either settles the block.
void StartCopy(const Block& block, Device::Direction direction, BlockBuffer bytes,
               std::function<Status()> on_copied);

// Ends a load, by a copy if the status is good and it is no prefetch. `served` belongs to the stage
// that held the block, unless that has counted it already.
void CompleteLoad(const Block& block, const Status& status, BlockBuffer bytes,
                  Counters* hit_counters);

}  // namespace ucm
