// The stored file, in both formats: every change to it is detected, and compression is lossless.
#include "format/chunk_file.h"

#include "format/chunk_encoder.h"
#include "format/crc32c.h"
#include "store_fixture.h"

namespace ucm::testing {
namespace {

using Bytes = std::vector<std::byte>;

const Address kBlockAddress{HashOf(1), {{7}, 1, 2}};
const Address kChunkAddress{HashOf(1), {{7}, 1, 2, OwnerTag{9}}};
const Chunking kChunking{2, 16, R"({"order": "tokens"})"};

// Describes a file of one block in format 1, and of the blocks 32 and 33 in format 2.
ChunkFile Plan(const Address& address, const std::vector<size_t>& part_sizes) {
  return {address, address.partition.owner ? Extent{32, 2} : Extent{}, part_sizes, kChunking};
}

// Encodes the file in slices of at most `limit` bytes, as the Posix stage would write it.
Bytes Encoded(const ChunkFile& plan, size_t element_size = 0, size_t limit = SIZE_MAX,
              Bytes raw = {}) {
  raw.resize(plan.RawSize(plan.all_parts()), std::byte{0x5A});
  ChunkEncoder encoder(plan, kChunking.layout, element_size);
  Bytes file, buffer;
  const auto write = [&](ChunkEncoder::Piece piece) {
    REQUIRE((piece.offset | piece.bytes.size() | (piece.bytes.data() - buffer.data())) %
                kAlignment ==
            0);
    file.resize(std::max(file.size(), piece.offset + piece.bytes.size()));
    std::ranges::copy(piece.bytes, file.begin() + piece.offset);
  };
  const std::vector slices = plan.Split(plan.all_parts(), limit);
  for (const PartRange slice : slices) {
    buffer.assign(encoder.BufferSize(slice), std::byte{0xEE});
    std::copy_n(&raw[plan.RawSize({0, slice.first})], plan.RawSize(slice),
                &buffer[encoder.DataOffset(slice)]);
    write(encoder.Encode(slice, buffer));
  }
  if (slices.size() > 1) write(encoder.Header(buffer));
  return file;
}

// Returns the outcome of a load of `wanted`. Unless that is refused for its shape or its blocks, a
// scrub must find the same.
Outcome DecodeOutcome(const ChunkFile& wanted, const Bytes& file) {
  ChunkHeader header{wanted.header().address};
  Status status = header.Parse(file);
  if (status.ok()) {
    const ChunkFile stored(header);
    if (status = stored.Serves(wanted); !status.ok()) return status.outcome;
    Bytes image = file;
    image.resize(std::max(file.size(), header.size + stored.RawSize(stored.all_parts())));
    status = stored.DecodeAll(image, file.size());
  }
  REQUIRE(ChunkFile::Check(header.address, file).outcome == status.outcome);
  return status.outcome;
}

// Sets 32-bit fields of a one-page header, as another writer might have, with a valid checksum.
Bytes WithFields(Bytes file, const std::map<size_t, uint32_t>& fields) {
  for (const auto& [offset, value] : fields) std::memcpy(&file[offset], &value, sizeof value);
  const uint32_t checksum = Crc32c(std::span(file).first(kAlignment).subspan(12));
  std::memcpy(&file[8], &checksum, sizeof checksum);
  return file;
}

}  // namespace

TEST_CASE("a change to any byte is damage, with and without compression") {
  for (const Address& address : {kBlockAddress, kChunkAddress}) {
    for (const size_t element_size : {0, 2}) {
      const ChunkFile plan = Plan(address, {100, 8000, 1});
      Bytes file = Encoded(plan, element_size);
      REQUIRE((file.size() < plan.size() || element_size == 0 || !address.partition.owner));
      REQUIRE(DecodeOutcome(plan, file) == kOk);
      for (size_t i = 0; i < file.size(); ++i) {
        CAPTURE(i);
        const auto bit = static_cast<std::byte>(1 << (i % 8));
        file[i] ^= bit;
        REQUIRE(DecodeOutcome(plan, file) == kDamaged);
        file[i] ^= bit;
      }
    }
  }
}

TEST_CASE("any mix of parts survives compression and slicing, and none grows") {
  std::mt19937 random(1);
  size_t shrunk = 0;
  for (size_t round = 0; round < 300; ++round) {
    CAPTURE(round);
    std::vector<size_t> sizes(1 + random() % 6);
    for (size_t& size : sizes)
      size = 1 + random() % 3000 * (random() % 2 ? 4 : 1) + random() % 2 * 3;
    const ChunkFile plan = Plan(random() % 2 ? kBlockAddress : kChunkAddress, sizes);
    Bytes raw;
    for (const PartEntry& part : plan.header().parts) {
      // Random bytes, or bytes as predictable as exponents.
      const unsigned mask = random() % 2 ? 0xFF : 0x03;
      std::generate_n(std::back_inserter(raw), part.raw_size,
                      [&] { return std::byte(random() & mask); });
    }
    const size_t element_size = std::array{0, 1, 2, 4}[round % 4];
    Bytes file = Encoded(plan, element_size, 1 + random() % 20000, raw);
    REQUIRE((file == Encoded(plan, element_size, SIZE_MAX, raw)));
    REQUIRE(file.size() <= plan.size());
    shrunk += file.size() < plan.size();

    const size_t first = random() % sizes.size();
    const PartRange slice{first, first + 1 + random() % (sizes.size() - first)};
    ChunkHeader header{plan.header().address};
    REQUIRE(header.Parse(file).outcome == kOk);
    const ChunkFile stored(header);
    file.resize(plan.size(), std::byte{0xEE});
    std::byte* data = &file[stored.StoredStart(slice)];
    REQUIRE(stored.Decode(slice, slice, data).outcome == kOk);
    REQUIRE(std::equal(data, data + plan.RawSize(slice), &raw[plan.RawSize({0, first})]));
  }
  REQUIRE(shrunk > 50);
}

TEST_CASE("slices are even, and only a single part exceeds their limit") {
  const auto ends = [](const std::vector<size_t>& sizes, size_t limit) {
    const ChunkFile file = Plan(kBlockAddress, sizes);
    std::vector<size_t> found;
    for (const PartRange slice : file.Split(file.all_parts(), limit)) found.push_back(slice.end);
    return found;
  };
  REQUIRE(ends(std::vector<size_t>(80, 128), 8192) == std::vector<size_t>{40, 80});
  REQUIRE(ends(std::vector<size_t>(64, 128), 8192) == std::vector<size_t>{64});
  REQUIRE(ends({3, 3, 50, 3, 3}, 10) == std::vector<size_t>{2, 3, 5});
}

TEST_CASE("any other length is damage") {
  for (const Address& address : {kBlockAddress, kChunkAddress}) {
    const ChunkFile plan = Plan(address, {100, 2000, 1});
    Bytes file = Encoded(plan);
    file.push_back({});
    for (size_t length = 0; length <= file.size(); ++length) {
      CAPTURE(length);
      const auto outcome = DecodeOutcome(plan, {file.begin(), file.begin() + length});
      REQUIRE(outcome == (length == plan.size() ? kOk : kDamaged));
    }
  }
}

TEST_CASE("a file under another name is damage") {
  const std::function<void(Address&)> changes[] = {
      [](Address& address) { address.hash = HashOf(2); },
      [](Address& address) { ++address.partition.ns[0]; },
      [](Address& address) { ++address.partition.group; },
      [](Address& address) { ++address.partition.shard; },
      [](Address& address) { address.partition.owner = OwnerTag{8}; },
  };
  for (const Address& address : {kBlockAddress, kChunkAddress}) {
    for (const auto& change : changes) {
      Address other = address;
      change(other);
      REQUIRE(DecodeOutcome(Plan(other, {100}), Encoded(Plan(address, {100}))) == kDamaged);
    }
  }
}

TEST_CASE("an intact file of another shape is refused but is not damage") {
  for (const Address& address : {kBlockAddress, kChunkAddress}) {
    const Bytes file = Encoded(Plan(address, {100, 200}));
    REQUIRE(DecodeOutcome(Plan(address, {200, 100}), file) == kFailed);
    REQUIRE(DecodeOutcome(Plan(address, {300}), file) == kFailed);
  }
  const std::vector<size_t> sizes{100};
  const ChunkFile other_tokens(kChunkAddress, {32, 2}, sizes, {2, 32});
  REQUIRE(DecodeOutcome(other_tokens, Encoded(Plan(kChunkAddress, sizes))) == kFailed);
}

TEST_CASE("a header can span several pages") {
  const std::vector<size_t> sizes(300, 10);
  REQUIRE(Plan(kBlockAddress, sizes).header().size == 3 * kAlignment);
  REQUIRE(Plan(kChunkAddress, sizes).header().size == 4 * kAlignment);
  for (const Address& address : {kBlockAddress, kChunkAddress}) {
    REQUIRE(DecodeOutcome(Plan(address, sizes), Encoded(Plan(address, sizes))) == kOk);
  }
}

TEST_CASE("a chunk that needs a newer reader is a miss, and optional records are skipped") {
  constexpr size_t kVersion = 16, kBlocks = 96, kRecordsSize = 108, kCipher = 112, kCodec = 184;
  const size_t record = 160 + 48 + kChunking.layout.size();
  const ChunkFile plan = Plan(kChunkAddress, {100});
  const auto outcome = [&](const std::map<size_t, uint32_t>& fields) {
    return DecodeOutcome(plan, WithFields(Encoded(plan), fields));
  };
  REQUIRE(outcome({{kRecordsSize, 13}, {record, 77}, {record + 4, 5}}) == kOk);
  REQUIRE(outcome({{kRecordsSize, 13}, {record, 0x80000001}, {record + 4, 5}}) == kMissing);
  REQUIRE(outcome({{kVersion, 0x10003}}) == kMissing);
  REQUIRE(outcome({{kCipher, 1}}) == kMissing);
  REQUIRE(outcome({{kCodec, 3}}) == kMissing);
  REQUIRE(outcome({{kRecordsSize, 13}, {record, 77}, {record + 4, 6}}) == kDamaged);
  REQUIRE(outcome({{kRecordsSize, kAlignment}}) == kDamaged);
  REQUIRE(outcome({{kBlocks, 0}}) == kDamaged);
}

}  // namespace ucm::testing
