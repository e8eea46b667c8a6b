// The block file format: every change to a file is detected, and compression is lossless.
#include "format/block_file.h"

#include "store_fixture.h"

namespace ucm::testing {
namespace {

const Address kAddress{HashOf(1), {{7}, 1, 2}};

std::vector<std::byte> Encoded(const BlockFile& file, size_t element_size = 0) {
  std::vector<std::byte> image(file.size(), std::byte{0x5A});
  image.resize(file.Encode(kAddress, image, element_size));
  return image;
}

Outcome DecodeOutcome(const BlockFile& file, const Address& address, std::vector<std::byte> image) {
  const size_t length = image.size();
  image.resize(std::max(length, file.size()));
  return file.Decode(address, image, length, {0, file.parts()}).outcome;
}

}  // namespace

TEST_CASE("a change to any byte is damage") {
  const BlockFile file({100, 4000, 1});
  auto image = Encoded(file);
  REQUIRE(DecodeOutcome(file, kAddress, image) == kOk);
  for (size_t i = 0; i < image.size(); ++i) {
    CAPTURE(i);
    const auto bit = static_cast<std::byte>(1 << (i % 8));
    image[i] ^= bit;
    REQUIRE(DecodeOutcome(file, kAddress, image) == kDamaged);
    image[i] ^= bit;
  }
}

TEST_CASE("a change to any byte of a compressed file is damage") {
  const BlockFile file({100, 16000, 1});
  auto image = Encoded(file, 2);
  REQUIRE(image.size() < file.size());
  REQUIRE(DecodeOutcome(file, kAddress, image) == kOk);
  for (std::byte& byte : image) {
    byte ^= std::byte{4};
    REQUIRE(DecodeOutcome(file, kAddress, image) == kDamaged);
    byte ^= std::byte{4};
  }
}

TEST_CASE("any mix of parts survives compression and none grows") {
  std::mt19937 random(1);
  size_t shrunk = 0;
  for (size_t round = 0; round < 300; ++round) {
    CAPTURE(round);
    std::vector<size_t> sizes(1 + random() % 6);
    for (size_t& size : sizes)
      size = 1 + random() % 3000 * (random() % 2 ? 4 : 1) + random() % 2 * 3;
    const BlockFile file(sizes);
    std::vector<std::byte> image(file.size());
    for (size_t part = 0; part < sizes.size(); ++part) {
      // Random bytes, or bytes as predictable as exponents.
      const unsigned mask = random() % 2 ? 0xFF : 0x03;
      std::generate_n(&image[file.offset(part)], sizes[part],
                      [&] { return std::byte(random() & mask); });
    }
    const auto original = image;
    const size_t length = file.Encode(kAddress, image, size_t{1} << round % 3);
    shrunk += length < file.size();
    std::fill(image.begin() + length, image.end(), std::byte{0xEE});

    const size_t first = random() % sizes.size(),
                 end = first + 1 + random() % (sizes.size() - first);
    REQUIRE(length <= file.size());
    REQUIRE(file.Decode(kAddress, image, length, {first, end}).outcome == kOk);
    REQUIRE(std::equal(image.data() + file.offset(first), image.data() + file.offset(end),
                       &original[file.offset(first)]));
  }
  REQUIRE(shrunk > 50);
}

TEST_CASE("any other length is damage") {
  const BlockFile file({100, 4000, 1});
  auto image = Encoded(file);
  image.push_back({});
  for (size_t length = 0; length <= image.size(); ++length) {
    CAPTURE(length);
    const auto outcome = DecodeOutcome(file, kAddress, {image.begin(), image.begin() + length});
    REQUIRE(outcome == (length == file.size() ? kOk : kDamaged));
  }
}

TEST_CASE("a file under another block's name is damage") {
  const BlockFile file({100});
  for (const Address& other : {Address{HashOf(2), {{7}, 1, 2}}, Address{HashOf(1), {{8}, 1, 2}},
                               Address{HashOf(1), {{7}, 0, 2}}, Address{HashOf(1), {{7}, 1, 3}}}) {
    REQUIRE(DecodeOutcome(file, other, Encoded(file)) == kDamaged);
  }
}

TEST_CASE("an intact file of another layout is refused but is not damage") {
  const auto image = Encoded(BlockFile({100, 200}));
  REQUIRE(DecodeOutcome(BlockFile({200, 100}), kAddress, image) == kFailed);
  REQUIRE(DecodeOutcome(BlockFile({300}), kAddress, image) == kFailed);
}

TEST_CASE("a header can span several pages") {
  const BlockFile file(std::vector<size_t>(300, 10));
  REQUIRE(file.offset(0) == 3 * kAlignment);
  REQUIRE(DecodeOutcome(file, kAddress, Encoded(file)) == kOk);
}

}  // namespace ucm::testing
