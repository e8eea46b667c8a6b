// Copies one block between the engine's memory and a stage's buffer.
#pragma once

#include <functional>

#include "stages/buffer_pool.h"
#include "ucm/stage.h"

namespace ucm {

struct Block;

// A block's bytes in a stage's buffer. A stalled copy can outlive the store, so this object keeps
// the buffer and its pool alive.
struct BlockBuffer {
  // Owns the buffer's pool. It is declared before `buffer`, so that it is released after it.
  std::shared_ptr<void> stage;
  std::shared_ptr<const void> buffer;
  std::byte* data;  // The start of the block, whose parts lie back to back.
  // If there is more than one segment, the block is scattered over these instead.
  std::span<const Segment> segments{};
};

// Waits for the transfer's fence, and submits the copy to the device. If the copy succeeds before
// its deadline, `on_copied` runs, on any thread. A failure of the copy or of `on_copied` settles
// the block.
void StartCopy(const Block& block, Device::Direction direction, BlockBuffer bytes,
               std::function<Status()> on_copied);

// Finishes the load of a block that was read with `status`. After a good read it copies the block
// to the engine, unless the load is a prefetch. `hit_counters` belongs to the stage that held the
// block, and is null if that stage has already counted the load.
void CompleteLoad(const Block& block, const Status& status, BlockBuffer bytes,
                  Counters* hit_counters);

}  // namespace ucm
