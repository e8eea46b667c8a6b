#include "block_file.h"

#include "rig.h"

namespace ucm::testing {
namespace {

const Address kAddress{HashOf(1), {{7}, 1, 2}};

std::vector<std::byte> Sealed(const BlockFile& file) {
  std::vector<std::byte> image(file.size(), std::byte{0x5A});
  file.Seal(kAddress, image);
  return image;
}

}  // namespace

TEST(AChangeToAnyByteIsDamage) {
  const BlockFile file({100, 4000, 1});
  auto image = Sealed(file);
  CHECK(file.Verify(kAddress, image, {0, 3}).ok());
  for (size_t i = 0; i < image.size(); ++i) {
    const auto bit = static_cast<std::byte>(1 << (i % 8));
    image[i] ^= bit;
    CHECK(file.Verify(kAddress, image, {0, 3}).outcome == kDamaged);
    image[i] ^= bit;
  }
}

TEST(AnyOtherLengthIsDamage) {
  const BlockFile file({100, 4000, 1});
  auto image = Sealed(file);
  image.push_back({});
  for (size_t length = 0; length <= image.size(); ++length) {
    const auto outcome = file.Verify(kAddress, std::span(image).first(length), {0, 3}).outcome;
    CHECK(outcome == (length == file.size() ? kOk : kDamaged));
  }
}

TEST(AFileUnderAnotherBlocksNameIsDamage) {
  const BlockFile file({100});
  for (const Address& other : {Address{HashOf(2), {{7}, 1, 2}}, Address{HashOf(1), {{8}, 1, 2}},
                               Address{HashOf(1), {{7}, 0, 2}}, Address{HashOf(1), {{7}, 1, 3}}}) {
    CHECK(file.Verify(other, Sealed(file), {0, 1}).outcome == kDamaged);
  }
}

TEST(ASoundFileOfAnotherLayoutIsRefusedButNotDamage) {
  const auto image = Sealed(BlockFile({100, 200}));
  CHECK(BlockFile({200, 100}).Verify(kAddress, image, {0, 2}).outcome == kFailed);
  CHECK(BlockFile({300}).Verify(kAddress, image, {0, 1}).outcome == kFailed);
}

TEST(AHeaderCanSpanSeveralPages) {
  const BlockFile file(std::vector<size_t>(300, 10));
  CHECK(file.offset(0) == 3 * kAlignment);
  CHECK(file.Verify(kAddress, Sealed(file), {0, 300}).ok());
}

}  // namespace ucm::testing
