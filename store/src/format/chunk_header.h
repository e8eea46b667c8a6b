// The header of a stored file, which is all that differs between formats 1 and 2. docs/format.md is
// the specification.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "ucm/address.h"
#include "ucm/task.h"

namespace ucm {

// The codec of an uncompressed part. Any other value is the element size of a compressed part.
inline constexpr uint32_t kRaw = 0;

struct PartEntry {
  uint64_t offset;
  uint64_t stored_size;
  uint64_t raw_size;
  uint32_t codec;
  uint32_t checksum;  // Of the stored bytes.
};

// The header is in format 2 if the address has an owner. Format 1 stores neither `extent` nor
// `block_tokens`, which then keep their defaults.
struct ChunkHeader {
  static constexpr size_t kLargest = 16 << 20;

  // Returns the size of the header that this release writes.
  static size_t SizeFor(const Partition& partition, size_t parts, std::string_view layout);
  // Returns the size that a file's first bytes claim for its header, which is not verified. Returns
  // zero if they cannot start a header.
  static size_t ClaimedSize(std::span<const std::byte> start);

  // Reads the header from a file's first bytes, and verifies it against `address`. kDamaged means
  // that no reader can use the file. After any other failure, the file must be kept.
  Status Parse(std::span<const std::byte> start);
  // Writes `size` bytes. REQUIRES: `size` is what SizeFor() gives for this layout.
  void Encode(std::string_view layout, std::span<std::byte> into) const;

  Address address;
  Extent extent{};
  size_t block_tokens = 0;
  size_t size = 0;
  // The parts lie back to back after the header, and none is larger than its raw size.
  std::vector<PartEntry> parts{};
};

}  // namespace ucm
