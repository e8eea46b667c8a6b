// Every CRC-32C implementation that this CPU can run, against the checksum's definition.
#include "format/crc32c.h"

#include <random>
#include <string_view>

#include "assertions.h"

namespace ucm::testing {

TEST_CASE("every kernel gives the standard check value") {
  for (const auto& kernel : Crc32cKernels()) {
    INFO("kernel := ", std::string(kernel.name));
    REQUIRE(kernel.checksum(std::as_bytes(std::span(std::string_view("123456789")))) == 0xE3069283);
    REQUIRE(kernel.checksum({}) == 0);
  }
}

TEST_CASE("every kernel matches the bitwise definition at every length") {
  std::mt19937 random(1);
  std::vector<std::byte> data(5000);
  for (auto& byte : data) byte = static_cast<std::byte>(random());
  const auto unaligned = std::span(data).subspan(3);

  uint32_t state = ~0u;
  for (size_t length = 1; length <= unaligned.size(); ++length) {
    CAPTURE(length);
    state ^= static_cast<uint8_t>(unaligned[length - 1]);
    for (int bit = 0; bit < 8; ++bit) state = (state >> 1) ^ (state & 1 ? 0x82F63B78 : 0);
    for (const auto& kernel : Crc32cKernels()) {
      INFO("kernel := ", std::string(kernel.name));
      REQUIRE(kernel.checksum(unaligned.first(length)) == ~state);
    }
  }
}

}  // namespace ucm::testing
