#include "format/chunk_header.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "format/alignment.h"
#include "format/codec.h"
#include "format/crc32c.h"

namespace ucm {
namespace {

constexpr uint16_t kCrc32c = 1;
constexpr uint32_t kNoCipher = 0;
// A reader may skip an extension record that it does not know, unless its type has this bit.
constexpr uint32_t kRequiredRecord = 0x80000000;
// With this limit, no sum of a header's sizes overflows.
constexpr uint64_t kLargestPart = uint64_t{1} << 40;

// The fields that both formats start with.
struct Preamble {
  std::array<char, 8> magic;
  uint32_t checksum;  // Covers the rest of the header, with its padding.
  uint32_t size;
  uint16_t version;
  uint16_t checksum_algorithm;
  uint32_t parts;
  uint32_t group;
  uint32_t shard;
  NamespaceId ns;
  Hash hash;
};

// The fields that follow in format 2.
struct ChunkFields {
  OwnerTag owner;
  uint64_t first;
  uint32_t blocks;
  uint32_t block_tokens;
  uint32_t layout_size;
  uint32_t records_size = 0;
  uint32_t cipher = kNoCipher;
  uint32_t reserved = 0;
  std::array<uint8_t, 16> key_id{};
  std::array<uint8_t, 24> nonce{};
};

struct RecordHead {
  uint32_t type;
  uint32_t size;
};

static_assert(sizeof(Preamble) == 80 && std::has_unique_object_representations_v<Preamble>);
static_assert(sizeof(ChunkFields) == 80 && std::has_unique_object_representations_v<ChunkFields>);
static_assert(sizeof(PartEntry) == 32 && std::has_unique_object_representations_v<PartEntry>);

struct Encoding {
  std::array<char, 8> magic;
  uint16_t version;
  size_t fields_size;
  size_t entry_size;
  Outcome if_newer;

  size_t EntryOffset(size_t part) const { return fields_size + part * entry_size; }
};

// In format 2, each part's entry ends with room for a cipher's tag.
constexpr size_t kTagSize = 16;
constexpr Encoding kFormat1{{'U', 'C', 'M', 'B', 'L', 'O', 'C', 'K'},
                            1,
                            sizeof(Preamble),
                            sizeof(PartEntry),
                            Outcome::kFailed};
constexpr Encoding kFormat2{{'U', 'C', 'M', 'C', 'H', 'U', 'N', 'K'},
                            2,
                            sizeof(Preamble) + sizeof(ChunkFields),
                            sizeof(PartEntry) + kTagSize,
                            Outcome::kMissing};

const Encoding& EncodingOf(const Partition& partition) {
  return partition.owner ? kFormat2 : kFormat1;
}

template <typename T>
T Get(std::span<const std::byte> bytes, size_t offset) {
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

template <typename T>
void Put(std::span<std::byte> bytes, size_t offset, const T& value) {
  std::memcpy(bytes.data() + offset, &value, sizeof value);
}

uint32_t HeaderChecksum(std::span<const std::byte> header) {
  return Crc32c(header.subspan(offsetof(Preamble, size)));
}

Status Damaged(std::string why) { return {Outcome::kDamaged, std::move(why)}; }
Status Malformed() { return Damaged("its header is malformed"); }
Status Newer(const Encoding& encoding) { return {encoding.if_newer, "a newer ucm-adapt wrote it"}; }

Status CheckRecords(std::span<const std::byte> records) {
  while (!records.empty()) {
    if (records.size() < sizeof(RecordHead)) return Malformed();
    const auto [type, size] = Get<RecordHead>(records, 0);
    if (size > records.size() - sizeof(RecordHead)) return Malformed();
    if (type & kRequiredRecord) return Newer(kFormat2);
    records = records.subspan(sizeof(RecordHead) + size);
  }
  return {};
}

// `rest` is what the header has after its part entries.
Status CheckChunkFields(const ChunkFields& fields, std::span<const std::byte> rest) {
  if (fields.cipher != kNoCipher) return Newer(kFormat2);
  if (fields.blocks == 0 || fields.first > UINT64_MAX - fields.blocks ||
      size_t{fields.layout_size} + fields.records_size > rest.size()) {
    return Malformed();
  }
  return CheckRecords(rest.subspan(fields.layout_size, fields.records_size));
}

Status CheckEntries(const Encoding& encoding, std::span<const PartEntry> parts, size_t start) {
  for (const auto& [offset, stored, raw, codec, checksum] : parts) {
    if (codec != kRaw && !codec::Supports(codec)) return Newer(encoding);
    if (raw > kLargestPart) return {Outcome::kFailed, "it is too large to check"};
    if (offset != start || stored > raw || (codec == kRaw && stored != raw)) {
      return {Outcome::kFailed, "its parts have sizes or offsets that this release cannot read"};
    }
    start += stored;
  }
  return {};
}

}  // namespace

size_t ChunkHeader::SizeFor(const Partition& partition, size_t parts, std::string_view layout) {
  return AlignUp(EncodingOf(partition).EntryOffset(parts) + (partition.owner ? layout.size() : 0));
}

size_t ChunkHeader::ClaimedSize(std::span<const std::byte> start) {
  const size_t claimed = start.size() < kAlignment ? 0 : Get<Preamble>(start, 0).size;
  return claimed <= kLargest && claimed % kAlignment == 0 ? claimed : 0;
}

Status ChunkHeader::Parse(std::span<const std::byte> start) {
  const Encoding& encoding = EncodingOf(address.partition);
  if (start.size() < kAlignment) return Damaged("it is truncated");
  const auto preamble = Get<Preamble>(start, 0);
  if (preamble.magic != encoding.magic) return Damaged("it is not a block file");
  size = ClaimedSize(start);
  if (size == 0 || size > start.size() || preamble.checksum != HeaderChecksum(start.first(size))) {
    return Damaged("its header does not match its checksum");
  }
  if (preamble.version != encoding.version || preamble.checksum_algorithm != kCrc32c) {
    return Newer(encoding);
  }
  if (preamble.parts == 0) return Damaged("it has no parts");
  const size_t entries_end = encoding.EntryOffset(preamble.parts);
  if (entries_end > size) return Malformed();

  Address named{preamble.hash, {preamble.ns, preamble.group, preamble.shard}};
  if (address.partition.owner) {
    const auto fields = Get<ChunkFields>(start, sizeof(Preamble));
    const Status status = CheckChunkFields(fields, start.first(size).subspan(entries_end));
    if (!status.ok()) return status;
    named.partition.owner = fields.owner;
    extent = {fields.first, fields.blocks};
    block_tokens = fields.block_tokens;
  }
  if (named != address) return Damaged("it holds another block");

  parts.resize(preamble.parts);
  for (size_t part = 0; part < parts.size(); ++part) {
    parts[part] = Get<PartEntry>(start, encoding.EntryOffset(part));
  }
  return CheckEntries(encoding, parts, size);
}

void ChunkHeader::Encode(std::string_view layout, std::span<std::byte> into) const {
  const auto u32 = [](size_t number) { return static_cast<uint32_t>(number); };
  const auto& [ns, group, shard, owner] = address.partition;
  const Encoding& encoding = EncodingOf(address.partition);
  into = into.first(size);
  std::ranges::fill(into, std::byte{0});
  Put(into, 0,
      Preamble{encoding.magic, 0, u32(size), encoding.version, kCrc32c, u32(parts.size()), group,
               shard, ns, address.hash});
  for (size_t part = 0; part < parts.size(); ++part) {
    Put(into, encoding.EntryOffset(part), parts[part]);
  }
  if (owner) {
    Put(into, sizeof(Preamble),
        ChunkFields{*owner, extent.first, u32(extent.blocks), u32(block_tokens),
                    u32(layout.size())});
    std::ranges::copy(std::as_bytes(std::span(layout)),
                      into.begin() + encoding.EntryOffset(parts.size()));
  }
  Put(into, offsetof(Preamble, checksum), HeaderChecksum(into));
}

}  // namespace ucm
