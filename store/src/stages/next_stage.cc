#include "stages/next_stage.h"

#include <cstring>
#include <numeric>

#include "devices/streaming_copy.h"

namespace ucm {
namespace {

// Host memory whose addresses are offsets into a list of segments, because a page can straddle two
// segments, which no Fragment could describe.
class SegmentDevice final : public Device {
 public:
  // The address of the first byte. A fragment cannot have the address zero.
  static constexpr uintptr_t kStart = kAlignment;

  explicit SegmentDevice(std::span<const Segment> segments)
      : segments_(segments.begin(), segments.end()) {}

  void Submit(Direction direction, std::unique_ptr<Copy> copy) override {
    std::vector<Run> runs;
    if (!copy->Begin(runs)) return;
    const bool to_segments = direction == Direction::kToEngine;
    SegmentCursor cursor(segments_);
    for (Run run : runs) {
      cursor.ForEachShare(run.engine - kStart, run.size, [&](Segment share) {
        if (to_segments) {
          StreamingCopy(share.data(), run.buffer, share.size());
        } else {
          std::memcpy(run.buffer, share.data(), share.size());  // The checksum reads these next.
        }
        run.buffer += share.size();
      });
    }
    FinishStreamingCopies();
    copy->End({});
  }

  bool CopiesInline() const override { return true; }
  std::string Describe() const override { return "a stage's buffer"; }

 private:
  const std::vector<Segment> segments_;
};

}  // namespace

std::shared_ptr<Memory> AsMemory(const Memory& shape, size_t blocks,
                                 std::span<const Segment> bytes) {
  std::vector<std::vector<Fragment>> parts;
  for (uintptr_t address = SegmentDevice::kStart; const size_t size : shape.part_sizes()) {
    parts.push_back({{address, size, size}});
    address += size * blocks;
  }
  // A memory without bytes is only for Stage::Prepare(), which remembers each device that it sees.
  const auto device = bytes.empty() ? HostDevice() : std::make_shared<SegmentDevice>(bytes);
  return std::make_shared<Memory>(device, parts, blocks, shape.element_size(), shape.chunking());
}

Status TransferWithNextStage(Stage& next, TransferMethod method, const Chunk& chunk,
                             std::span<const Segment> bytes, const std::function<bool()>& wanted) {
  std::vector<size_t> slots(chunk.in_task.blocks);
  std::iota(slots.begin(), slots.end(), 0);
  const auto memory = AsMemory(chunk.memory(), slots.size(), bytes);
  // This inner task is cancelled when the outer one ends, so it needs no real deadline.
  const auto task = std::make_shared<Task>(slots.size(), std::chrono::hours(24 * 365));
  std::invoke(method, next, task,
              Transfer{chunk.usage(), memory, std::move(slots), memory->all_parts()});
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
