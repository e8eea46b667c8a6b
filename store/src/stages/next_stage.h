// Moves one block between a stage's own buffer and the next stage of the pipeline.
#pragma once

#include <functional>

#include "stages/batch.h"
#include "stages/segment.h"

namespace ucm {

// Describes a stage's buffer as a host Memory with one slot and the part sizes of `shape`. The next
// stage can then load into the buffer, or dump from it, as it would with the engine's memory.
inline std::shared_ptr<Memory> AsMemory(const Memory& shape, std::span<const Segment> bytes) {
  std::vector<std::vector<Fragment>> parts;
  SegmentCursor cursor(bytes);
  for (const size_t size : shape.part_sizes()) {
    auto& fragments = parts.emplace_back();
    cursor.Advance(size, [&](Segment segment) {
      fragments.push_back(
          {reinterpret_cast<uintptr_t>(segment.data()), segment.size(), segment.size()});
    });
  }
  return std::make_shared<Memory>(HostDevice(), parts, 1, shape.element_size());
}

// Either &Stage::Load or &Stage::Dump.
using TransferMethod = void (Stage::*)(std::shared_ptr<Task>, Transfer);

// Loads or dumps the block through `next`, and waits for the outcome. Returns kCancelled only after
// `wanted` has returned false. Whatever the outcome, the next stage no longer touches `bytes` when
// this returns.
inline Status TransferWithNextStage(Stage& next, TransferMethod method, const Block& block,
                                    std::span<const Segment> bytes,
                                    const std::function<bool()>& wanted) {
  const auto memory = AsMemory(block.memory(), bytes);
  // This inner task is cancelled when the outer one ends, so it needs no real deadline.
  const auto task = std::make_shared<Task>(1, std::chrono::hours(24 * 365));
  std::invoke(method, next, task,
              Transfer{block.transfer().Only(block.index), memory, {0}, memory->all_parts()});
  while (!task->Wait(Clock::now() + kRecheck)) {
    next.CheckHealth();  // This drops the task if storage has stalled.
    if (wanted()) continue;
    task->Cancel();
    task->Wait();
    return {Outcome::kCancelled};
  }
  return {task->Outcomes()[0], task->Error()};
}

}  // namespace ucm
