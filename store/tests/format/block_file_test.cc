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

TEST(AChangeToAnyByteIsDamage) {
  const BlockFile file({100, 4000, 1});
  auto image = Encoded(file);
  CHECK(DecodeOutcome(file, kAddress, image) == kOk);
  for (size_t i = 0; i < image.size(); ++i) {
    const auto bit = static_cast<std::byte>(1 << (i % 8));
    image[i] ^= bit;
    CHECK(DecodeOutcome(file, kAddress, image) == kDamaged);
    image[i] ^= bit;
  }
}

TEST(AChangeToAnyByteOfACompressedFileIsDamage) {
  const BlockFile file({100, 16000, 1});
  auto image = Encoded(file, 2);
  CHECK(image.size() < file.size() && DecodeOutcome(file, kAddress, image) == kOk);
  for (std::byte& byte : image) {
    byte ^= std::byte{4};
    CHECK(DecodeOutcome(file, kAddress, image) == kDamaged);
    byte ^= std::byte{4};
  }
}

TEST(AnyMixOfPartsSurvivesCompressionAndNoneGrows) {
  std::mt19937 random(1);
  size_t shrunk = 0;
  for (size_t round = 0; round < 300; ++round) {
    std::vector<size_t> sizes(1 + random() % 6);
    for (size_t& size : sizes)
      size = 1 + random() % 3000 * (random() % 2 ? 4 : 1) + random() % 2 * 3;
    const BlockFile file(sizes);
    std::vector<std::byte> image(file.size());
    for (size_t part = 0; part < sizes.size(); ++part) {
      const unsigned mask = random() % 2 ? 0xFF : 0x03;  // noise, or something like exponents
      std::generate_n(&image[file.offset(part)], sizes[part],
                      [&] { return std::byte(random() & mask); });
    }
    const auto original = image;
    const size_t length = file.Encode(kAddress, image, size_t{1} << round % 3);
    shrunk += length < file.size();
    std::fill(image.begin() + length, image.end(), std::byte{0xEE});

    const size_t first = random() % sizes.size(),
                 end = first + 1 + random() % (sizes.size() - first);
    CHECK(length <= file.size() && file.Decode(kAddress, image, length, {first, end}).ok());
    CHECK(std::equal(image.data() + file.offset(first), image.data() + file.offset(end),
                     &original[file.offset(first)]));
  }
  CHECK(shrunk > 50);
}

TEST(AnyOtherLengthIsDamage) {
  const BlockFile file({100, 4000, 1});
  auto image = Encoded(file);
  image.push_back({});
  for (size_t length = 0; length <= image.size(); ++length) {
    const auto outcome = DecodeOutcome(file, kAddress, {image.begin(), image.begin() + length});
    CHECK(outcome == (length == file.size() ? kOk : kDamaged));
  }
}

TEST(AFileUnderAnotherBlocksNameIsDamage) {
  const BlockFile file({100});
  for (const Address& other : {Address{HashOf(2), {{7}, 1, 2}}, Address{HashOf(1), {{8}, 1, 2}},
                               Address{HashOf(1), {{7}, 0, 2}}, Address{HashOf(1), {{7}, 1, 3}}}) {
    CHECK(DecodeOutcome(file, other, Encoded(file)) == kDamaged);
  }
}

TEST(ASoundFileOfAnotherLayoutIsRefusedButNotDamage) {
  const auto image = Encoded(BlockFile({100, 200}));
  CHECK(DecodeOutcome(BlockFile({200, 100}), kAddress, image) == kFailed);
  CHECK(DecodeOutcome(BlockFile({300}), kAddress, image) == kFailed);
}

TEST(AHeaderCanSpanSeveralPages) {
  const BlockFile file(std::vector<size_t>(300, 10));
  CHECK(file.offset(0) == 3 * kAlignment);
  CHECK(DecodeOutcome(file, kAddress, Encoded(file)) == kOk);
}

}  // namespace ucm::testing
