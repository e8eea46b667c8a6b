// Locates and verifies the parts of a stored chunk, in either format. docs/format.md is the
// specification.
//
// A part of a chunk has that part of each of its blocks, back to back. A "slice" is a run of parts
// that shares a buffer, and that is read or written with one call.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "format/alignment.h"
#include "format/chunk_header.h"
#include "ucm/memory.h"

namespace ucm {

// The const methods are thread-safe.
class ChunkFile {
 public:
  // Describes the uncompressed file of these blocks, without its checksums. `part_sizes` are those
  // of one block.
  ChunkFile(const Address& address, Extent extent, std::span<const size_t> part_sizes,
            const Chunking& chunking = {});
  ChunkFile(const Address& address, Extent extent, const Memory& shape)
      : ChunkFile(address, extent, shape.part_sizes(), shape.chunking()) {}
  // REQUIRES: the header was parsed without an error.
  explicit ChunkFile(ChunkHeader header);

  const ChunkHeader& header() const { return header_; }
  PartRange all_parts() const { return {0, header_.parts.size()}; }
  size_t size() const { return AlignUp(StoredEnd(all_parts())); }
  size_t RawSize(PartRange parts) const { return raw_ends_[parts.end] - raw_ends_[parts.first]; }
  // The file offsets at which the stored bytes of these parts start and end.
  size_t StoredStart(PartRange parts) const { return header_.parts[parts.first].offset; }
  size_t StoredEnd(PartRange parts) const;

  // Splits the parts into runs of about equal raw size. Only a single part can exceed `limit`.
  std::vector<PartRange> Split(PartRange parts, size_t limit) const;

  // Returns whether this file can serve a load of `wanted`, a file that was described for it. The
  // result is kMissing if blocks are lacking, and kFailed if the blocks have another shape.
  Status Serves(const ChunkFile& wanted) const;

  // `bytes` is what reading gave, from the slice's first stored byte on. Checks that the slice is
  // all there, and that only the padding follows the file's last part.
  Status CheckLength(PartRange slice, std::span<const std::byte> bytes) const;
  // Verifies `parts` of a slice that starts at `data`, and leaves them where they would be if the
  // slice were uncompressed. That overwrites the stored bytes of later parts, so a slice is decoded
  // from its end to its start.
  Status Decode(PartRange slice, PartRange parts, std::byte* data) const;

  // Verifies a whole file whose first `length` bytes are in `image`, and decodes it in place.
  // REQUIRES: `image` has room for the uncompressed file.
  Status DecodeAll(std::span<std::byte> image, size_t length) const;
  // Verifies a whole file, without changing it. The outcomes are those of ChunkHeader::Parse().
  static Status Check(const Address& address, std::span<const std::byte> bytes);

 private:
  ChunkHeader header_;
  std::vector<size_t> raw_ends_{0};  // Item i is the raw size of the first i parts.
};

}  // namespace ucm
