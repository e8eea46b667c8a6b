// How much of a file the Posix stage reads or writes at a time.
#pragma once

#include <algorithm>

#include "format/chunk_file.h"

namespace ucm {

class Slicer {
 public:
  // `budget` is the size of the pool that the slices' buffers come from. It holds several slices,
  // so that copies overlap with I/O.
  explicit Slicer(size_t budget) : limit_(std::clamp(budget / 4, kAlignment, kLargestSlice)) {}

  // A format-1 file is always one slice, so that it is verified before any of it is copied.
  std::vector<PartRange> Slices(const ChunkFile& file, PartRange parts) const {
    return file.header().address.partition.owner ? file.Split(parts, limit_) : std::vector{parts};
  }

  // Returns a buffer size that is enough for any slice of this memory's chunks, in either format.
  size_t LargestBuffer(const Memory& memory) const {
    const auto& [blocks, block_tokens, layout] = memory.chunking();
    const size_t parts = std::max({memory.block_size(), std::min(limit_, memory.chunk_size()),
                                   std::ranges::max(memory.part_sizes()) * blocks});
    // One more page is for a slice's offset within a page, and one to read past the file's end.
    return ChunkHeader::SizeFor({.owner = OwnerTag{}}, memory.all_parts().end, layout) +
           AlignUp(parts) + 2 * kAlignment;
  }

 private:
  // Calls of this size keep a disk or a link busy, and take few operations for a chunk.
  static constexpr size_t kLargestSlice = 8 << 20;

  const size_t limit_;
};

}  // namespace ucm
