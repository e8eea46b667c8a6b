#include "stages/block_copy.h"

#include "stages/batch.h"

namespace ucm {
namespace {

// The runs from the index `first` on assume a contiguous buffer, and cover the block's bytes from
// `offset` on. This replaces them with runs that point into the segments.
void Scatter(std::vector<Device::Run>& runs, size_t first, std::span<const Segment> segments,
             size_t offset) {
  const std::vector<Device::Run> contiguous(runs.begin() + first, runs.end());
  runs.resize(first);
  SegmentCursor cursor(segments);
  cursor.Advance(offset, [](Segment) {});
  for (Device::Run run : contiguous) {
    cursor.Advance(run.size, [&](Segment segment) {
      runs.push_back({run.engine, segment.data(), segment.size()});
      run.engine += segment.size();
    });
  }
}

// Reports each step of the copy to the task and to the memory, so that the engine gets neither the
// slot nor the memory back while the device can still touch it.
class BlockCopy final : public Device::Copy {
 public:
  BlockCopy(Block block, BlockBuffer bytes, std::function<Status()> on_copied)
      : block_(std::move(block)), bytes_(std::move(bytes)), on_copied_(std::move(on_copied)) {}

  bool Begin(std::vector<Device::Run>& runs) override {
    if (!task().BeginCopy(block_.index)) return false;
    const Transfer& transfer = block_.transfer();
    const size_t offset = memory().part_offset(transfer.parts.first);
    const size_t before = runs.size();
    const Status status = CatchAsStatus([&] {
      const size_t slot = transfer.slots[block_.index];
      memory().AppendRuns(slot, transfer.parts, bytes_.data + offset, runs);
      if (bytes_.segments.size() > 1) Scatter(runs, before, bytes_.segments, offset);
      return memory().BeginCopy();
    });
    if (status.ok()) {
      state_ = State::kRunning;
    } else {
      runs.resize(before);
      task().EndCopy(block_.index, status);
    }
    return status.ok();
  }

  void Stall(const Status& status) override {
    state_ = State::kStalled;
    memory().StallCopy();
    task().StallCopy(block_.index, status);
  }

  void End(const Status& status) override {
    if (state_ == State::kQueued) return block_.Settle(status);
    memory().EndCopy(state_ == State::kStalled);
    task().EndCopy(block_.index, status);
    if (state_ == State::kStalled || !status.ok()) return;
    if (const Status next = CatchAsStatus(on_copied_); !next.ok()) block_.Settle(next);
  }

 private:
  enum class State { kQueued, kRunning, kStalled };

  Task& task() const { return *block_.batch->task; }
  Memory& memory() const { return *block_.transfer().memory; }

  const Block block_;
  const BlockBuffer bytes_;
  const std::function<Status()> on_copied_;
  State state_ = State::kQueued;
};

}  // namespace

void StartCopy(const Block& block, Device::Direction direction, BlockBuffer bytes,
               std::function<Status()> on_copied) {
  // The wait for compute comes before Task::BeginCopy(), so the task can still expire during the
  // wait.
  if (const auto& fence = block.transfer().after; fence && block.Pending()) {
    const Status ready = fence->Wait([&] { return block.Pending(); });
    if (!ready.ok()) return block.Settle(ready);
  }
  block.memory().device()->Submit(
      direction, std::make_unique<BlockCopy>(block, std::move(bytes), std::move(on_copied)));
}

void CompleteLoad(const Block& block, const Status& status, BlockBuffer bytes,
                  Counters* hit_counters) {
  if (!status.ok() || block.transfer().slots.empty()) return block.Settle(status);
  StartCopy(block, Device::Direction::kToEngine, std::move(bytes), [block, hit_counters] {
    if (hit_counters) {
      const auto [first, end] = block.transfer().parts;
      hit_counters->loaded_blocks += first == 0;
      hit_counters->loaded_bytes +=
          block.memory().part_offset(end) - block.memory().part_offset(first);
    }
    block.Settle({});
    return Status{};
  });
}

}  // namespace ucm
