// Moves one block between a stage's own buffer and the stage behind it.
#pragma once

#include <functional>

#include "stages/batch.h"
#include "stages/segment.h"

namespace ucm {

// A buffer as the one slot of a memory, for the next stage to fill or read.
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

using TransferMethod = void (Stage::*)(std::shared_ptr<Task>, Transfer);

// Returns kCancelled only once `wanted` has said no. The next stage is then done with the bytes.
inline Status TransferWithNextStage(Stage& next, TransferMethod method, const Block& block,
                                    std::span<const Segment> bytes,
                                    const std::function<bool()>& wanted) {
  const auto memory = AsMemory(block.memory(), bytes);
  // It is cancelled when ours ends, and needs no deadline of its own.
  const auto task = std::make_shared<Task>(1, std::chrono::hours(24 * 365));
  const auto [hash, partition] = block.address();
  std::invoke(method, next, task,
              Transfer{partition, {hash}, memory, {0}, memory->all_parts(), nullptr, block.use()});
  while (!task->Wait(Clock::now() + kRecheck)) {
    next.CheckHealth();  // which drops the task if storage has stalled
    if (wanted()) continue;
    task->Cancel();
    task->Wait();
    return {Outcome::kCancelled};
  }
  return {task->Outcomes()[0], task->Error()};
}

}  // namespace ucm
