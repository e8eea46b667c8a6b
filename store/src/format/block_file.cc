#include "format/block_file.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "format/codec.h"
#include "format/crc32c.h"

namespace ucm {
namespace {

constexpr std::array<char, 8> kMagic = {'U', 'C', 'M', 'B', 'L', 'O', 'C', 'K'};
constexpr uint16_t kVersion = 1;
constexpr uint16_t kCrc32c = 1;
// The codec of an uncompressed part. Any other value is the element size of a compressed part.
constexpr uint32_t kRaw = 0;
constexpr size_t kLargestBlock = size_t{1} << 32;

struct Header {
  std::array<char, 8> magic;
  // Covers the rest of the header, with its part entries and padding.
  uint32_t checksum;
  uint32_t size;
  uint16_t version;
  uint16_t checksum_algorithm;
  uint32_t parts;
  uint32_t group;
  uint32_t shard;
  NamespaceId ns;
  Hash hash;
};

struct PartEntry {
  uint64_t offset;
  uint64_t stored_size;
  uint64_t raw_size;
  uint32_t codec;
  uint32_t checksum;
};

static_assert(sizeof(Header) == 80 && std::has_unique_object_representations_v<Header>);
static_assert(sizeof(PartEntry) == 32 && std::has_unique_object_representations_v<PartEntry>);

constexpr size_t EntryOffset(size_t part) { return sizeof(Header) + part * sizeof(PartEntry); }

template <typename T>
T Get(std::span<const std::byte> image, size_t offset) {
  T value;
  std::memcpy(&value, image.data() + offset, sizeof value);
  return value;
}

template <typename T>
void Put(std::span<std::byte> image, size_t offset, const T& value) {
  std::memcpy(image.data() + offset, &value, sizeof value);
}

uint32_t HeaderChecksum(std::span<const std::byte> image, size_t size) {
  return Crc32c(image.first(size).subspan(offsetof(Header, size)));
}

Status Damaged(std::string why) { return {Outcome::kDamaged, std::move(why)}; }

Status CheckHeader(const Address& address, std::span<const std::byte> image, size_t length) {
  if (length < kAlignment) return Damaged("it is truncated");
  const auto header = Get<Header>(image, 0);
  if (header.magic != kMagic) return Damaged("it is not a block file");
  if (header.size < EntryOffset(header.parts) || header.size > length ||
      header.checksum != HeaderChecksum(image, header.size)) {
    return Damaged("its header does not match its checksum");
  }
  if (header.version != kVersion || header.checksum_algorithm != kCrc32c) {
    return {Outcome::kFailed, "a newer ucm-adapt wrote it"};
  }
  if (Address{header.hash, {header.ns, header.group, header.shard}} != address) {
    return Damaged("it holds another block");
  }
  return {};
}

}  // namespace

BlockFile::BlockFile(const std::vector<size_t>& part_sizes)
    : offsets_{AlignUp(EntryOffset(part_sizes.size()))} {
  for (size_t size : part_sizes) offsets_.push_back(offsets_.back() + size);
}

size_t BlockFile::Encode(const Address& address, std::span<std::byte> image,
                         size_t element_size) const {
  std::ranges::fill(image.first(offset(0)), std::byte{0});
  size_t end = offset(0);
  for (size_t part = 0; part < parts(); ++part) {
    const auto raw = image.first(offset(part + 1)).subspan(offset(part));
    const size_t encoded = element_size ? codec::Encode(raw, element_size, &image[end]) : 0;
    if (!encoded && end < offset(part)) std::memmove(&image[end], raw.data(), raw.size());
    const auto stored = image.subspan(end, encoded ? encoded : raw.size());
    Put(image, EntryOffset(part),
        PartEntry{end, stored.size(), raw.size(),
                  encoded ? static_cast<uint32_t>(element_size) : kRaw, Crc32c(stored)});
    end += stored.size();
  }
  std::ranges::fill(image.first(AlignUp(end)).subspan(end), std::byte{0});
  const auto& [ns, group, shard, owner] = address.partition;
  Put(image, 0,
      Header{kMagic, 0, static_cast<uint32_t>(offset(0)), kVersion, kCrc32c,
             static_cast<uint32_t>(parts()), group, shard, ns, address.hash});
  Put(image, offsetof(Header, checksum), HeaderChecksum(image, offset(0)));
  return AlignUp(end);
}

std::pair<size_t, size_t> BlockFile::Locate(std::span<const std::byte> image,
                                            PartRange range) const {
  const auto first = Get<PartEntry>(image, EntryOffset(range.first));
  const auto last = Get<PartEntry>(image, EntryOffset(range.end - 1));
  const size_t end =
      std::clamp<size_t>(last.offset + last.stored_size, offset(0), offset(range.end));
  return {AlignDown(std::min<size_t>(first.offset, end)), AlignUp(end)};
}

Status BlockFile::Decode(const Address& address, std::span<std::byte> image, size_t length,
                         PartRange range) const {
  if (Status status = CheckHeader(address, image, length); !status.ok()) return status;

  const Status other_layout{Outcome::kFailed, "its parts have other sizes than the memory's"};
  if (Get<Header>(image, 0).parts != parts()) return other_layout;
  const auto entry = [&](size_t part) { return Get<PartEntry>(image, EntryOffset(part)); };
  size_t end = offset(0);
  for (size_t part = 0; part < parts(); ++part) {
    const auto [at, stored, raw, codec, checksum] = entry(part);
    if (codec != kRaw && !codec::Supports(codec))
      return {Outcome::kFailed, "a newer ucm-adapt encoded it"};
    if (at != end || raw != offset(part + 1) - offset(part) || stored > raw ||
        (codec == kRaw && stored != raw)) {
      return other_layout;
    }
    end += stored;
  }

  if (length < Locate(image, range).second) return Damaged("it is truncated");
  if (range.end == parts()) {
    const auto is_zero = [](std::byte byte) { return byte == std::byte{0}; };
    if (length > AlignUp(end) || !std::ranges::all_of(image.first(length).subspan(end), is_zero)) {
      return Damaged("it has bytes after its last part");
    }
  }
  // Parts are decoded in place from last to first. A part only ever moves to a higher offset, so it
  // overwrites only stored bytes that have already been decoded.
  for (size_t part = range.end; part-- > range.first;) {
    const auto [at, stored_size, raw_size, codec, checksum] = entry(part);
    const auto stored = image.subspan(at, stored_size), raw = image.subspan(offset(part), raw_size);
    if (Crc32c(stored) != checksum || (codec != kRaw && !codec::Decode(stored, codec, raw))) {
      return Damaged("part " + std::to_string(part) + " does not match its checksum");
    }
    if (codec == kRaw && at < offset(part)) std::memmove(raw.data(), stored.data(), raw.size());
  }
  return {};
}

Status BlockFile::Check(const Address& address, std::span<const std::byte> bytes) {
  if (Status status = CheckHeader(address, bytes, bytes.size()); !status.ok()) return status;
  std::vector<size_t> sizes(Get<Header>(bytes, 0).parts);
  size_t room = kLargestBlock;
  for (size_t part = 0; part < sizes.size(); room -= sizes[part++]) {
    sizes[part] = Get<PartEntry>(bytes, EntryOffset(part)).raw_size;
    if (sizes[part] > room) return {Outcome::kFailed, "it is too large to check"};
  }
  if (sizes.empty()) return Damaged("it has no parts");
  const BlockFile file(sizes);
  std::vector<std::byte> image(std::max(file.size(), bytes.size()));
  std::ranges::copy(bytes, image.begin());
  return file.Decode(address, image, bytes.size(), {0, file.parts()});
}

}  // namespace ucm
