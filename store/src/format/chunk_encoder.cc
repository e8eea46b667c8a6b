#include "format/chunk_encoder.h"

#include <algorithm>
#include <cstring>

#include "format/codec.h"
#include "format/crc32c.h"

namespace ucm {

ChunkEncoder::ChunkEncoder(ChunkFile plan, std::string_view layout, size_t element_size)
    : plan_(std::move(plan)),
      layout_(layout),
      element_size_(element_size),
      early_checksums_(plan_.all_parts().end),
      header_(plan_.header()),
      end_(header_.size) {}

// Every buffer starts with room for the header. The parts then have the same offset in a page as in
// the uncompressed file, so that no byte has to move unless it is compressed.
size_t ChunkEncoder::DataOffset(PartRange slice) const {
  return plan_.header().size + plan_.StoredStart(slice) % kAlignment;
}

size_t ChunkEncoder::BufferSize(PartRange slice) const {
  return AlignUp(DataOffset(slice) + plan_.RawSize(slice));
}

void ChunkEncoder::ChecksumEarly(PartRange parts, const std::byte* data) {
  if (element_size_) return;
  for (size_t part = parts.first; part < parts.end; ++part) {
    const size_t size = plan_.RawSize({part, part + 1});
    early_checksums_[part] = Crc32c({data, size});
    data += size;
  }
}

ChunkEncoder::Piece ChunkEncoder::Encode(PartRange slice, std::span<std::byte> buffer) {
  // After compression the carry can be longer than the gap before the raw parts. The piece then
  // starts a page earlier, in the header's room.
  const size_t data = DataOffset(slice);
  size_t start = AlignDown(data - carry_.size());
  size_t offset = AlignDown(end_);
  std::byte* stored = std::ranges::copy(carry_, buffer.data() + start).out;
  for (size_t part = slice.first; part < slice.end; ++part) {
    stored += EncodePart(part, buffer.data() + data + plan_.RawSize({slice.first, part}), stored);
  }

  const bool is_last = slice.end == plan_.all_parts().end;
  const size_t filled = stored - buffer.data();
  const size_t end = is_last ? AlignUp(filled) : AlignDown(filled);
  if (is_last) {
    std::fill(stored, buffer.data() + end, std::byte{0});
  } else {
    carry_.assign(buffer.data() + end, stored);
  }
  if (slice.first == 0) {
    start = offset = 0;
    if (is_last) {
      Header(buffer);
    } else {
      std::ranges::fill(buffer.first(header_.size), std::byte{0});
    }
  }
  return {offset, buffer.subspan(start, end - start)};
}

ChunkEncoder::Piece ChunkEncoder::Header(std::span<std::byte> buffer) const {
  header_.Encode(layout_, buffer);
  return {0, buffer.first(header_.size)};
}

size_t ChunkEncoder::EncodePart(size_t part, const std::byte* raw, std::byte* stored) {
  PartEntry& entry = header_.parts[part];
  const size_t compressed =
      element_size_ ? codec::Encode({raw, entry.raw_size}, element_size_, stored) : 0;
  if (compressed) {
    entry.codec = static_cast<uint32_t>(element_size_);
    entry.stored_size = compressed;
  } else if (stored != raw) {
    std::memmove(stored, raw, entry.raw_size);
  }
  const auto& early = early_checksums_[part];
  entry.checksum = early ? *early : Crc32c({stored, entry.stored_size});
  entry.offset = end_;
  end_ += entry.stored_size;
  return entry.stored_size;
}

}  // namespace ucm
