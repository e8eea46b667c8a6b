#include "stages/posix/file_writer.h"

#include <mutex>
#include <thread>
#include <utility>

#include "format/chunk_encoder.h"
#include "stages/chunk_copy.h"
#include "stages/posix/file_reader.h"

namespace ucm {
namespace {

constexpr size_t kPosixCopyThreads = 2;

// Returns whether the chunk's stored file should stay, because it has these blocks, has more
// blocks, or is a newer release's. Opening it also asks an NFS server whether it is still there,
// whereas the client can answer a stat for a minute after another host has removed the file.
bool IsWorthKeeping(Directory& directory, const ChunkHeader& ours) {
  StoredFile file(directory, ours.address);
  ChunkHeader stored{ours.address};
  Status parsed;
  if (!ReadHeader(file, ours.size, stored, parsed).ok()) return false;
  if (!parsed.ok()) return parsed.outcome != Outcome::kDamaged;
  return stored.extent.Contains(ours.extent) || stored.extent.blocks > ours.extent.blocks;
}

}  // namespace

// An unfinished file, whose deletion may block. If no job deletes it, because the pool has stopped,
// a thread of its own does. The thread that stops a pool is the engine's.
struct FileWriter::AbandonedFile {
  ~AbandonedFile() {
    if (!file) return;
    CatchAsStatus([&] {
      std::thread([owner = stage, late = std::move(file)]() mutable { late.reset(); }).detach();
      return Status{};
    });
  }

  std::shared_ptr<void> stage;
  std::unique_ptr<NewFile> file;
};

// The save of one chunk. Its copies and its write job share it.
//
// It waits for the collector when it is created, before it has a buffer. Otherwise the saves that
// wait could hold the buffers that an admitted one needs to finish.
class FileWriter::Save : public std::enable_shared_from_this<Save> {
 public:
  Save(FileWriter& writer, std::shared_ptr<void> stage, Directory& directory, const Chunk& chunk)
      : stage_(std::move(stage)),
        writer_(writer),
        directory_(directory),
        chunk_(chunk),
        encoder_(chunk.File(), chunk.memory().chunking().layout,
                 writer.compress_ ? chunk.memory().element_size() : 0),
        slices_(writer.slicer_.Slices(encoder_.plan(), encoder_.plan().all_parts())),
        admission_(
            writer.collector_.Admit(encoder_.plan().size(), [&] { return chunk.Pending(); })),
        ready_(slices_.size()) {}

  // The chunk was settled between two slices. This can run on any thread, even a device's.
  ~Save() {
    if (!target_) return;
    CatchAsStatus([&] {
      const auto abandoned = std::make_shared<AbandonedFile>();
      abandoned->stage = stage_;
      abandoned->file = std::move(target_);
      std::ignore = writer_.write_pool_.Submit([abandoned] { abandoned->file.reset(); });
      return Status{};
    });
  }

  void CopyOut() {
    if (admission_.status().outcome == Outcome::kFailed) EndWithoutRoom();
    if (!admission_.status().ok()) return;
    for (size_t index = 0; index < slices_.size(); ++index) {
      const size_t size = encoder_.BufferSize(slices_[index]);
      const Buffer buffer = writer_.buffers_.Acquire(size, [&] { return chunk_.Pending(); });
      if (!buffer) return;
      CopySlice(index, buffer);
    }
  }

 private:
  using Buffer = BufferPool::Buffer;

  // A chunk that is stored already needs no room. The check can block, so it is a write job.
  void EndWithoutRoom() {
    const auto check = [self = shared_from_this(), this] {
      if (!chunk_.Pending()) return;
      End(CatchAsStatus([&] { return IsStored() ? Status{} : admission_.status(); }));
    };
    if (!writer_.write_pool_.Submit(check)) End(admission_.status());
  }

  void CopySlice(size_t index, const Buffer& buffer) {
    const PartRange slice = slices_[index];
    const Device& device = *chunk_.memory().device();
    std::byte* data = buffer->data() + encoder_.DataOffset(slice);
    // There are several steps only if each ends before the next begins, so the last step's success
    // is the slice's.
    for (const PartRange step : CopySteps(encoder_.plan(), slice, device)) {
      const std::byte* copied = data + encoder_.plan().RawSize({slice.first, step.first});
      const bool is_cached = device.CopiesInline();
      CopyFromEngine(chunk_, step, {stage_, buffer, data, chunk_.extent(), slice.first},
                     [=, self = shared_from_this(), this] {
                       if (is_cached) encoder_.ChecksumEarly(step, copied);
                       return step.end == slice.end ? QueueSlice(index, buffer) : Status{};
                     });
    }
  }

  Status QueueSlice(size_t index, Buffer buffer) {
    std::unique_lock lock(mutex_);
    if (ended_) return {};
    ready_[index] = std::move(buffer);
    if (index != next_ || std::exchange(writing_, true)) return {};
    lock.unlock();
    if (writer_.write_pool_.Submit([self = shared_from_this()] { self->WriteReadySlices(); })) {
      return {};
    }
    return {Outcome::kDropped, std::string(kQueueFull)};
  }

  // Returns the next slice's index and buffer. If the buffer is null, the write job has to end.
  std::pair<size_t, Buffer> TakeReadySlice() {
    std::lock_guard lock(mutex_);
    writing_ = ready_[next_] != nullptr;
    if (!writing_) return {};
    ++next_;
    return {next_ - 1, std::move(ready_[next_ - 1])};
  }

  void WriteReadySlices() {
    std::optional<Status> outcome;
    while (!outcome && chunk_.Pending()) {
      const auto slice = TakeReadySlice();
      if (!slice.second) return;
      const Status status = CatchAsStatus([&] {
        outcome = WriteSlice(slices_[slice.first], *slice.second);
        return Status{};
      });
      if (!status.ok()) outcome = status;
    }
    target_.reset();
    if (outcome) End(*outcome);
    std::lock_guard lock(mutex_);
    ended_ = true;
    ready_.clear();
  }

  void End(const Status& outcome) {
    admission_.End(outcome, written_bytes_);
    writer_.health_.Record(HealthMonitor::kWrite, outcome);
    writer_.counters_.CountFault(outcome, chunk_.in_task.blocks);
    chunk_.Settle(outcome);
  }

  // Returns the chunk's outcome, or nothing if the next slice is needed.
  std::optional<Status> WriteSlice(PartRange slice, std::span<std::byte> buffer) {
    const bool is_first = slice.first == 0, is_last = slice.end == slices_.back().end;
    if (is_first && IsStored()) return Status{};
    auto piece = encoder_.Encode(slice, buffer);
    if (is_first) target_ = std::make_unique<NewFile>(directory_, chunk_.address());
    written_bytes_ = piece.offset + piece.bytes.size();
    const LinkShare::Turn turn = writer_.link_.Write([&] { return chunk_.Pending(); });
    if (!turn) return Status{Outcome::kCancelled};
    Status status = target_->Write(piece.offset, piece.bytes);
    if (status.ok() && !is_last) return std::nullopt;
    if (status.ok() && !is_first) {
      piece = encoder_.Header(buffer);
      status = target_->Write(piece.offset, piece.bytes);
    }
    if (status.ok()) status = target_->Commit(time_ns_);
    if (status.ok()) writer_.counters_.CountDump(chunk_.in_task.blocks, chunk_.raw_size());
    return status;
  }

  // Records the use if the chunk has a file, and returns whether that file makes a write needless.
  bool IsStored() {
    Recency& recency = writer_.recency_;
    time_ns_ =
        recency.TimeToSet(chunk_.address(), chunk_.use()).value_or(recency.TimeOf(chunk_.use()));
    const ChunkHeader& header = encoder_.plan().header();
    return directory_.TouchIfUsable(header.address, time_ns_) &&
           (!header.address.partition.owner || IsWorthKeeping(directory_, header));
  }

  const std::shared_ptr<void> stage_;  // This is first, so that it outlives the buffers.
  FileWriter& writer_;
  Directory& directory_;
  const Chunk chunk_;
  ChunkEncoder encoder_;
  const std::vector<PartRange> slices_;
  Admission admission_;

  // Only the write job uses these.
  std::unique_ptr<NewFile> target_;
  int64_t time_ns_ = 0;
  size_t written_bytes_ = 0;

  std::mutex mutex_;

  // Guarded by mutex_:
  std::vector<Buffer> ready_;  // The slices that have been copied and not taken, by index.
  size_t next_ = 0;
  bool writing_ = false;
  bool ended_ = false;
};

FileWriter::FileWriter(const PosixOptions& options, Recency& recency, HealthMonitor& health,
                       Counters& counters, LinkShare& link, Collector& collector)
    : compress_(options.compress),
      slicer_(options.buffer_bytes / 2),
      recency_(recency),
      health_(health),
      counters_(counters),
      link_(link),
      collector_(collector),
      buffers_(options.buffer_bytes / 2),
      copy_pool_("ucm-copy", kPosixCopyThreads, options.max_queued_blocks),
      write_pool_("ucm-write", options.transfer_threads, options.max_queued_blocks) {}

void FileWriter::Prepare(const Memory& memory) {
  buffers_.Prepare(slicer_.LargestBuffer(memory), memory.device());
}

bool FileWriter::Queue(const std::shared_ptr<void>& stage, Directory& directory,
                       const Chunk& chunk) {
  const auto copy_out = [this, stage, &directory, chunk] {
    const Status status = CatchAsStatus([&] {
      std::make_shared<Save>(*this, stage, directory, chunk)->CopyOut();
      return Status{};
    });
    if (!status.ok()) chunk.Settle(status);
  };
  return copy_pool_.Submit(copy_out, chunk.in_task.blocks);
}

void FileWriter::Stop() {
  copy_pool_.Stop();
  write_pool_.Stop();
}

}  // namespace ucm
