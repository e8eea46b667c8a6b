#include "block_file.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "crc32c.h"

namespace ucm {
namespace {

constexpr std::array<char, 8> kMagic = {'U', 'C', 'M', 'B', 'L', 'O', 'C', 'K'};
constexpr uint16_t kVersion = 1;
constexpr uint16_t kCrc32c = 1;
constexpr uint32_t kRaw = 0;

struct Header {
  std::array<char, 8> magic;
  uint32_t checksum;  // of the rest of the header, padding included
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

}  // namespace

BlockFile::BlockFile(const std::vector<size_t>& part_sizes)
    : offsets_{AlignUp(EntryOffset(part_sizes.size()))} {
  for (size_t size : part_sizes) offsets_.push_back(offsets_.back() + size);
}

void BlockFile::Seal(const Address& address, std::span<std::byte> image) const {
  std::ranges::fill(image.first(offset(0)), std::byte{0});
  std::ranges::fill(image.first(size()).subspan(offset(parts())), std::byte{0});
  for (size_t part = 0; part < parts(); ++part) {
    const auto bytes = image.first(offset(part + 1)).subspan(offset(part));
    Put(image, EntryOffset(part),
        PartEntry{offset(part), bytes.size(), bytes.size(), kRaw, Crc32c(bytes)});
  }
  const auto& [ns, group, shard] = address.partition;
  Put(image, 0,
      Header{kMagic, 0, static_cast<uint32_t>(offset(0)), kVersion, kCrc32c,
             static_cast<uint32_t>(parts()), group, shard, ns, address.hash});
  Put(image, offsetof(Header, checksum), HeaderChecksum(image, offset(0)));
}

Status BlockFile::Verify(const Address& address, std::span<const std::byte> image,
                         PartRange range) const {
  if (image.size() < kAlignment) return Damaged("it is truncated");
  const auto header = Get<Header>(image, 0);
  if (header.magic != kMagic) return Damaged("it is not a block file");
  if (header.size < EntryOffset(header.parts) || header.size > image.size() ||
      header.checksum != HeaderChecksum(image, header.size)) {
    return Damaged("its header does not match its checksum");
  }
  if (header.version != kVersion || header.checksum_algorithm != kCrc32c) {
    return {Outcome::kFailed, "a newer ucm-adapt wrote it"};
  }
  if (Address{header.hash, {header.ns, header.group, header.shard}} != address) {
    return Damaged("it holds another block");
  }

  const Status other_layout{Outcome::kFailed, "its parts have other sizes than the memory's"};
  if (header.parts != parts()) return other_layout;
  for (size_t part = 0; part < parts(); ++part) {
    const auto entry = Get<PartEntry>(image, EntryOffset(part));
    if (entry.codec != kRaw) return {Outcome::kFailed, "a newer ucm-adapt encoded it"};
    const size_t expected = offset(part + 1) - offset(part);
    if (entry.offset != offset(part) || entry.raw_size != expected ||
        entry.stored_size != expected) {
      return other_layout;
    }
  }

  if (image.size() < AlignUp(offset(range.end))) return Damaged("it is truncated");
  if (range.end == parts()) {
    const auto padding = image.subspan(offset(parts()));
    if (image.size() > size() ||
        std::ranges::any_of(padding, [](auto b) { return b != std::byte{0}; })) {
      return Damaged("it has bytes after its last part");
    }
  }
  for (size_t part = range.first; part < range.end; ++part) {
    const auto bytes = image.first(offset(part + 1)).subspan(offset(part));
    if (Crc32c(bytes) != Get<PartEntry>(image, EntryOffset(part)).checksum) {
      return Damaged("part " + std::to_string(part) + " does not match its checksum");
    }
  }
  return {};
}

}  // namespace ucm
