#include "format/chunk_file.h"

#include <algorithm>
#include <cstring>

#include "format/codec.h"
#include "format/crc32c.h"

namespace ucm {
namespace {

constexpr size_t kLargestChecked = size_t{1} << 32;

ChunkHeader UncompressedHeader(const Address& address, Extent extent,
                               std::span<const size_t> part_sizes, const Chunking& chunking) {
  ChunkHeader header{address, extent, address.partition.owner ? chunking.block_tokens : 0,
                     ChunkHeader::SizeFor(address.partition, part_sizes.size(), chunking.layout)};
  header.parts.reserve(part_sizes.size());
  for (size_t offset = header.size; const size_t page_size : part_sizes) {
    const size_t size = page_size * extent.blocks;
    header.parts.push_back({offset, size, size, kRaw, 0});
    offset += size;
  }
  return header;
}

// Verifies a part, and decompresses it into `raw` if it is compressed.
Status VerifyPart(const ChunkHeader& header, size_t part, const std::byte* stored, std::byte* raw) {
  const auto& [offset, stored_size, raw_size, codec, checksum] = header.parts[part];
  const std::span bytes(stored, stored_size);
  if (Crc32c(bytes) == checksum &&
      (codec == kRaw || codec::Decode(bytes, codec, {raw, raw_size}))) {
    return {};
  }
  return {Outcome::kDamaged, "part " + std::to_string(part) + " does not match its checksum"};
}

}  // namespace

ChunkFile::ChunkFile(const Address& address, Extent extent, std::span<const size_t> part_sizes,
                     const Chunking& chunking)
    : ChunkFile(UncompressedHeader(address, extent, part_sizes, chunking)) {}

ChunkFile::ChunkFile(ChunkHeader header) : header_(std::move(header)) {
  raw_ends_.reserve(header_.parts.size() + 1);
  for (const PartEntry& part : header_.parts) raw_ends_.push_back(raw_ends_.back() + part.raw_size);
}

size_t ChunkFile::StoredEnd(PartRange parts) const {
  const PartEntry& last = header_.parts[parts.end - 1];
  return last.offset + last.stored_size;
}

std::vector<PartRange> ChunkFile::Split(PartRange parts, size_t limit) const {
  std::vector<PartRange> runs;
  while (parts.first < parts.end) {
    const size_t left = RawSize(parts);
    const size_t even_share = left <= limit ? left : left / ((left - 1) / limit + 1);
    PartRange run{parts.first, parts.first + 1};
    while (run.end < parts.end && RawSize(run) < even_share &&
           RawSize({run.first, run.end + 1}) <= limit) {
      ++run.end;
    }
    runs.push_back(run);
    parts.first = run.end;
  }
  return runs;
}

Status ChunkFile::Serves(const ChunkFile& wanted) const {
  const ChunkHeader& other = wanted.header_;
  const auto has_equal_pages = [&](const PartEntry& ours, const PartEntry& theirs) {
    return ours.raw_size % header_.extent.blocks == 0 &&
           ours.raw_size / header_.extent.blocks == theirs.raw_size / other.extent.blocks;
  };
  if (!std::ranges::equal(header_.parts, other.parts, has_equal_pages)) {
    return {Outcome::kFailed, "its parts have other sizes than the memory's"};
  }
  if (header_.block_tokens && other.block_tokens && header_.block_tokens != other.block_tokens) {
    return {Outcome::kFailed, "its blocks have " + std::to_string(header_.block_tokens) +
                                  " tokens, and the memory's " +
                                  std::to_string(other.block_tokens)};
  }
  return {header_.extent.Contains(other.extent) ? Outcome::kOk : Outcome::kMissing};
}

Status ChunkFile::CheckLength(PartRange slice, std::span<const std::byte> bytes) const {
  const size_t start = StoredStart(slice), end = StoredEnd(slice);
  if (start + bytes.size() < AlignUp(end)) return {Outcome::kDamaged, "it is truncated"};
  if (slice.end < all_parts().end) return {};
  const auto is_zero = [](std::byte byte) { return byte == std::byte{0}; };
  if (start + bytes.size() > size() || !std::ranges::all_of(bytes.subspan(end - start), is_zero)) {
    return {Outcome::kDamaged, "it has bytes after its last part"};
  }
  return {};
}

Status ChunkFile::Decode(PartRange slice, PartRange parts, std::byte* data) const {
  for (size_t part = parts.end; part-- > parts.first;) {
    const PartEntry& entry = header_.parts[part];
    const std::byte* stored = data + (entry.offset - StoredStart(slice));
    std::byte* raw = data + RawSize({slice.first, part});
    if (Status status = VerifyPart(header_, part, stored, raw); !status.ok()) return status;
    if (entry.codec == kRaw && stored != raw) std::memmove(raw, stored, entry.raw_size);
  }
  return {};
}

Status ChunkFile::DecodeAll(std::span<std::byte> image, size_t length) const {
  const auto body = image.first(length).subspan(header_.size);
  const Status status = CheckLength(all_parts(), body);
  return status.ok() ? Decode(all_parts(), all_parts(), body.data()) : status;
}

Status ChunkFile::Check(const Address& address, std::span<const std::byte> bytes) {
  ChunkHeader header{address};
  if (Status status = header.Parse(bytes); !status.ok()) return status;
  const ChunkFile file(header);
  if (file.RawSize(file.all_parts()) > kLargestChecked) {
    return {Outcome::kFailed, "it is too large to check"};
  }
  Status status = file.CheckLength(file.all_parts(), bytes.subspan(header.size));
  std::vector<std::byte> raw;
  for (size_t part = 0; part < header.parts.size() && status.ok(); ++part) {
    const PartEntry& entry = header.parts[part];
    if (entry.codec != kRaw) raw.resize(entry.raw_size);
    status = VerifyPart(header, part, bytes.data() + entry.offset, raw.data());
  }
  return status;
}

}  // namespace ucm
