// Turns the parts of a chunk into the bytes of its file, one slice after another, in place.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "format/chunk_file.h"

namespace ucm {

// Encode() and Header() are for one thread at a time. Any thread may call the other methods
// meanwhile, for slices that have not been passed to Encode() yet.
class ChunkEncoder {
 public:
  // Bytes for the file. Their address, offset and size are aligned if the slice's buffer is.
  struct Piece {
    size_t offset;
    std::span<const std::byte> bytes;
  };

  // `plan` is the uncompressed file, and `layout` must outlive this object. Unless `element_size`
  // is zero, the parts are compressed as elements of that many bytes.
  ChunkEncoder(ChunkFile plan, std::string_view layout, size_t element_size = 0);

  const ChunkFile& plan() const { return plan_; }
  // The size of a slice's buffer, and where in it the caller puts the raw parts, back to back.
  size_t BufferSize(PartRange slice) const;
  size_t DataOffset(PartRange slice) const;

  // Checksums these raw parts now, while they are in the CPU's cache, so that Encode() need not.
  void ChecksumEarly(PartRange parts, const std::byte* data);
  // Encodes the next slice. If the slice has all the parts, the piece is the whole file. Otherwise
  // the first piece has zeros in place of the header, and Header() has to be written last.
  Piece Encode(PartRange slice, std::span<std::byte> buffer);
  // `buffer` is that of any slice whose piece has been written.
  Piece Header(std::span<std::byte> buffer) const;

 private:
  // Encodes one part from `raw` to `stored`, which is not a higher address. Returns its size there.
  size_t EncodePart(size_t part, const std::byte* raw, std::byte* stored);

  const ChunkFile plan_;
  const std::string_view layout_;
  const size_t element_size_;
  std::vector<std::optional<uint32_t>> early_checksums_;
  ChunkHeader header_;
  size_t end_;  // The file offset at which the next part starts.
  // The bytes after the last aligned offset, which start the next piece.
  std::vector<std::byte> carry_;
};

}  // namespace ucm
