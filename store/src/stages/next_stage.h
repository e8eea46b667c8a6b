// Moves one chunk between a stage's own buffer and the next stage of the pipeline.
#pragma once

#include <functional>

#include "stages/batch.h"
#include "stages/segment.h"

namespace ucm {

// Describes a stage's buffer, which holds a chunk of this many blocks of `shape`, as a Memory with
// a slot for each block. The next stage can then load into the buffer, or dump from it, as it would
// with the engine's memory. A transfer must give the slots in ascending order.
std::shared_ptr<Memory> AsMemory(const Memory& shape, size_t blocks,
                                 std::span<const Segment> bytes);

// Either &Stage::Load or &Stage::Dump.
using TransferMethod = void (Stage::*)(std::shared_ptr<Task>, Transfer);

// Loads or dumps the chunk through `next`, and waits for the outcome. Returns kCancelled only after
// `wanted` has returned false. Whatever the outcome, the next stage no longer touches `bytes` when
// this returns.
Status TransferWithNextStage(Stage& next, TransferMethod method, const Chunk& chunk,
                             std::span<const Segment> bytes, const std::function<bool()>& wanted);

}  // namespace ucm
