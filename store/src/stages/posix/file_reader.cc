#include "stages/posix/file_reader.h"

#include <optional>
#include <ranges>

#include "stages/chunk_copy.h"

namespace ucm {
namespace {

struct alignas(kAlignment) Page {
  std::array<std::byte, kAlignment> bytes;
};

// A buffer for the file's bytes from `offset` on, which has the first `filled` of them.
struct Window {
  BufferPool::Buffer buffer{};
  size_t offset = 0;
  size_t filled = 0;
};

// Returns where a read of the slice stops, if its bytes end at `end`. Reading a page past the last
// part detects a file that is too long.
size_t ReadLimit(const ChunkFile& file, PartRange slice, size_t end) {
  return AlignUp(end) + (slice.end == file.all_parts().end ? kAlignment : 0);
}

// Returns the size of a window from `offset` on, in which the slice can be decompressed.
size_t WindowSize(const ChunkFile& file, PartRange slice, size_t offset) {
  return ReadLimit(file, slice, file.StoredStart(slice) + file.RawSize(slice)) - offset;
}

}  // namespace

Status ReadHeader(StoredFile& file, size_t expected_size, ChunkHeader& header, Status& parsed) {
  std::vector<Page> pages;
  size_t filled = 0;
  const auto read_up_to = [&](size_t size) {
    pages.resize(std::max(pages.size(), size / kAlignment));
    return file.Read(std::as_writable_bytes(std::span(pages)), 0, size, filled);
  };
  const auto bytes = [&] { return std::as_bytes(std::span(pages)).first(filled); };
  Status status = read_up_to(expected_size);
  if (status.ok()) status = read_up_to(ChunkHeader::ClaimedSize(bytes()));
  if (status.ok()) parsed = header.Parse(bytes());
  return status;
}

// The read of one file, for all the loads that wait for it. Loads can join until the first copy.
// The thread holds no buffer while it waits for one, so readers cannot deadlock.
class FileReader::Read {
 public:
  Read(FileReader& reader, std::shared_ptr<void> stage, const Chunk& first)
      : reader_(reader),
        stage_(std::move(stage)),
        first_(first),
        parts_(first.transfer().parts),
        key_(SharedReads::KeyOf(first, parts_)) {}

  void Run(Directory& directory) {
    const Status status = CatchAsStatus([&] {
      const LinkShare::Turn turn = reader_.link_.Read();
      StoredFile source(directory, first_.address());
      return ReadSlices(source);
    });
    if (status.ok() || status.outcome == Outcome::kCancelled) return;
    reader_.counters_.CountFault(status, first_.in_task.blocks);
    for (const Chunk& chunk : Waiters()) chunk.Settle(status);
  }

 private:
  Status ReadSlices(StoredFile& source) {
    const ChunkFile expected = first_.File();
    ChunkHeader header{first_.address()};
    Window window;
    if (Status status = ReadStart(source, expected, header, window); !status.ok()) return status;
    const ChunkFile file(std::move(header));
    if (Status status = file.Serves(expected); !status.ok()) return source.Reject(status);
    if (file.header().extent != expected.header().extent ||
        file.header().size != expected.header().size) {
      window = {};
    }
    for (const PartRange slice : reader_.slicer_.Slices(file, parts_)) {
      Status status = ReadSlice(source, file, slice, window);
      if (status.ok()) status = VerifyAndCopy(source, file, slice, window);
      if (!status.ok()) return status;
      window = {};
    }
    return {};
  }

  // Reads the header. If it is likely that the first slice is known without it, the same call reads
  // that slice into `window`.
  Status ReadStart(StoredFile& source, const ChunkFile& expected, ChunkHeader& header,
                   Window& window) {
    const size_t header_size = expected.header().size;
    const PartRange slice = reader_.slicer_.Slices(expected, parts_).front();
    const bool is_known = parts_.first == 0 &&
                          first_.extent().first % first_.memory().chunking().blocks == 0 &&
                          (slice.end == parts_.end || !reader_.expects_compression_);
    Status status, parsed;
    if (is_known) {
      if (!Acquire(window, WindowSize(expected, slice, 0))) return {Outcome::kCancelled};
      status = source.Read(*window.buffer, 0, header_size, window.filled);
      if (!status.ok()) return status;
      const auto start = window.buffer->first(window.filled);
      if (ChunkHeader::ClaimedSize(start) <= start.size()) {
        parsed = header.Parse(start);
        return parsed.ok() ? parsed : source.Reject(parsed);
      }
    }
    if (!Wanted()) return {Outcome::kCancelled};
    status = ReadHeader(source, header_size, header, parsed);
    return parsed.ok() ? status : source.Reject(parsed);
  }

  Status ReadSlice(StoredFile& source, const ChunkFile& file, PartRange slice, Window& window) {
    if (!window.buffer) {
      window.offset = AlignDown(file.StoredStart(slice));
      const size_t size = WindowSize(file, slice, window.offset);
      if (size > reader_.buffers_.LargestBuffer()) {
        return source.Reject({Outcome::kFailed, "it has more blocks than the memory's chunks"});
      }
      if (!Acquire(window, size)) return {Outcome::kCancelled};
    }
    const size_t end = file.StoredEnd(slice);
    const auto into = window.buffer->first(ReadLimit(file, slice, end) - window.offset);
    Status status = source.Read(into, window.offset, AlignUp(end) - window.offset, window.filled);
    // The copies that follow can end the load, by when health has to know of the read.
    if (slice.end == parts_.end) source.Close();
    return status;
  }

  Status VerifyAndCopy(StoredFile& source, const ChunkFile& file, PartRange slice,
                       const Window& window) {
    const size_t start = file.StoredStart(slice) - window.offset;
    std::byte* data = window.buffer->data() + start;
    Status status = file.CheckLength(slice, {data, window.filled - std::min(start, window.filled)});
    if (!status.ok()) return source.Reject(status);
    // A damaged block of format 1 leaves its slot untouched, so it is verified as a whole.
    const std::vector steps = first_.address().partition.owner
                                  ? CopySteps(file, slice, *first_.memory().device())
                                  : std::vector{slice};
    for (const PartRange step : std::views::reverse(steps)) {
      if (status = file.Decode(slice, step, data); !status.ok()) return source.Reject(status);
      for (const Chunk& chunk : Waiters()) {
        CopyToEngine(chunk, step, {stage_, window.buffer, data, file.header().extent, slice.first},
                     &reader_.counters_);
      }
    }
    return {};
  }

  bool Acquire(Window& window, size_t size) {
    window.buffer = reader_.buffers_.Acquire(size, [&] { return Wanted(); });
    return window.buffer != nullptr;
  }

  // After false, the read must end with kCancelled.
  bool Wanted() {
    return waiters_ ? std::ranges::any_of(*waiters_, &Chunk::Pending)
                    : reader_.reads_.StillWanted(key_);
  }

  const std::vector<Chunk>& Waiters() {
    if (!waiters_) waiters_ = reader_.reads_.Finish(key_);
    return *waiters_;
  }

  FileReader& reader_;
  const std::shared_ptr<void> stage_;
  const Chunk& first_;
  const PartRange parts_;
  const SharedReads::Key key_;
  std::optional<std::vector<Chunk>> waiters_;
};

FileReader::FileReader(const PosixOptions& options, Counters& counters, LinkShare& link)
    : expects_compression_(options.compress),
      slicer_(options.buffer_bytes / 2),
      counters_(counters),
      link_(link),
      buffers_(options.buffer_bytes / 2),
      threads_("ucm-read", options.transfer_threads, options.max_queued_blocks) {}

void FileReader::Prepare(const Memory& memory) {
  buffers_.Prepare(slicer_.LargestBuffer(memory), memory.device());
}

bool FileReader::Queue(const std::shared_ptr<void>& stage, Directory& directory,
                       const Chunk& chunk) {
  return reads_.Join(SharedReads::KeyOf(chunk, chunk.transfer().parts), chunk, [&] {
    return threads_.Submit(
        [this, stage, &directory, chunk] { Read(*this, stage, chunk).Run(directory); },
        chunk.in_task.blocks, chunk.batch->blocks);
  });
}

}  // namespace ucm
