#include "stages/chunk_copy.h"

namespace ucm {
namespace {

// This much fits in a core's own cache, beside the bytes that it is copied to or from.
constexpr size_t kCachedBytes = 256 << 10;

// The runs from the index `first` on assume a contiguous buffer. This replaces them with runs that
// point into the segments.
void Scatter(std::vector<Device::Run>& runs, size_t first, const ChunkBuffer& bytes) {
  const std::vector<Device::Run> contiguous(runs.begin() + first, runs.end());
  runs.resize(first);
  SegmentCursor cursor(bytes.segments);
  for (Device::Run run : contiguous) {
    cursor.ForEachShare(run.buffer - bytes.data, run.size, [&](Segment share) {
      runs.push_back({run.engine, share.data(), share.size()});
      run.engine += share.size();
    });
  }
}

// Reports each step of the copy to the task and to the memory, so that the engine gets neither the
// slots nor the memory back while the device can still touch them.
class ChunkCopy final : public Device::Copy {
 public:
  // The argument says whether this copy was the last of its chunk.
  using OnCopied = std::function<Status(bool)>;

  ChunkCopy(Chunk chunk, PartRange parts, ChunkBuffer bytes, OnCopied on_copied)
      : chunk_(std::move(chunk)),
        parts_(parts),
        bytes_(std::move(bytes)),
        on_copied_(std::move(on_copied)) {}

  bool Begin(std::vector<Device::Run>& runs) override {
    if (!chunk_.task().BeginCopy(chunk_.in_task)) return false;
    const size_t before = runs.size();
    const Status status = CatchAsStatus([&] {
      const auto slots =
          std::span(chunk_.transfer().slots).subspan(chunk_.in_task.first, chunk_.in_task.blocks);
      const size_t skipped = memory().PartsSize({bytes_.first_part, parts_.first});
      const Memory::Pages pages{bytes_.data + skipped * bytes_.extent.blocks, bytes_.extent.blocks,
                                chunk_.extent().first - bytes_.extent.first};
      memory().AppendRuns(slots, parts_, pages, runs);
      if (bytes_.segments.size() > 1) Scatter(runs, before, bytes_);
      return memory().BeginCopy();
    });
    if (status.ok()) {
      state_ = State::kRunning;
    } else {
      runs.resize(before);
      chunk_.task().EndCopy(chunk_.in_task, status);
    }
    return status.ok();
  }

  void Stall(const Status& status) override {
    state_ = State::kStalled;
    memory().StallCopy();
    chunk_.task().StallCopy(chunk_.in_task, status);
  }

  void End(const Status& status) override {
    if (state_ == State::kQueued) return chunk_.Settle(status);
    memory().EndCopy(state_ == State::kStalled);
    if (state_ == State::kStalled) return chunk_.task().EndStalledCopy(chunk_.in_task);
    chunk_.task().EndCopy(chunk_.in_task, status);
    if (!status.ok()) return;
    const size_t copied = chunk_.batch->parts_copied[chunk_.index] += parts_.size();
    const bool is_last = copied == chunk_.transfer().parts.size();
    if (const Status next = CatchAsStatus([&] { return on_copied_(is_last); }); !next.ok()) {
      chunk_.Settle(next);
    }
  }

 private:
  enum class State { kQueued, kRunning, kStalled };

  Memory& memory() const { return *chunk_.transfer().memory; }

  const Chunk chunk_;
  const PartRange parts_;
  const ChunkBuffer bytes_;
  const OnCopied on_copied_;
  State state_ = State::kQueued;
};

void StartCopy(const Chunk& chunk, Device::Direction direction, PartRange parts, ChunkBuffer bytes,
               ChunkCopy::OnCopied on_copied) {
  // The wait for compute comes before Task::BeginCopy(), so the task can still expire during the
  // wait.
  if (const auto& fence = chunk.transfer().after; fence && chunk.Pending()) {
    const Status ready = fence->Wait([&] { return chunk.Pending(); });
    if (!ready.ok()) return chunk.Settle(ready);
  }
  chunk.memory().device()->Submit(
      direction, std::make_unique<ChunkCopy>(chunk, parts, std::move(bytes), std::move(on_copied)));
}

}  // namespace

void CopyToEngine(const Chunk& chunk, PartRange parts, ChunkBuffer bytes, Counters* hit_counters) {
  if (chunk.transfer().slots.empty()) return chunk.Settle({});
  StartCopy(chunk, Device::Direction::kToEngine, parts, std::move(bytes),
            [chunk, hit_counters](bool is_last) {
              if (!is_last) return Status{};
              if (hit_counters) {
                const PartRange loaded = chunk.transfer().parts;
                const size_t blocks = chunk.in_task.blocks;
                hit_counters->loaded_blocks += loaded.first == 0 ? blocks : 0;
                hit_counters->loaded_bytes += blocks * chunk.memory().PartsSize(loaded);
              }
              chunk.Settle({});
              return Status{};
            });
}

void CopyFromEngine(const Chunk& chunk, PartRange parts, ChunkBuffer bytes,
                    std::function<Status()> on_copied) {
  StartCopy(chunk, Device::Direction::kFromEngine, parts, std::move(bytes),
            [chunk, on_copied = std::move(on_copied)](bool is_last) {
              if (is_last) chunk.task().Release(chunk.in_task);
              return on_copied();
            });
}

std::vector<PartRange> CopySteps(const ChunkFile& file, PartRange slice, const Device& device) {
  return device.CopiesInline() ? file.Split(slice, kCachedBytes) : std::vector{slice};
}

}  // namespace ucm
