#include "format/crc32c.h"

#include <random>
#include <string_view>

#include "harness.h"

namespace ucm::testing {

TEST(EveryKernelGivesTheStandardCheckValue) {
  for (const auto& kernel : Crc32cKernels()) {
    CHECK(kernel.checksum(std::as_bytes(std::span(std::string_view("123456789")))) == 0xE3069283);
    CHECK(kernel.checksum({}) == 0);
  }
}

TEST(EveryKernelMatchesTheBitwiseDefinitionAtEveryLength) {
  std::mt19937 random(1);
  std::vector<std::byte> data(5000);
  for (auto& byte : data) byte = static_cast<std::byte>(random());
  const auto unaligned = std::span(data).subspan(3);

  uint32_t state = ~0u;
  for (size_t length = 1; length <= unaligned.size(); ++length) {
    state ^= static_cast<uint8_t>(unaligned[length - 1]);
    for (int bit = 0; bit < 8; ++bit) state = (state >> 1) ^ (state & 1 ? 0x82F63B78 : 0);
    for (const auto& kernel : Crc32cKernels()) {
      CHECK(kernel.checksum(unaligned.first(length)) == ~state);
    }
  }
}

}  // namespace ucm::testing
