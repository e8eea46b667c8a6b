#include "format/names.h"

#include "assertions.h"

namespace ucm::testing {

TEST_CASE("each format has its own directory, and only format 2 names the owner") {
  Address address{{0xab, 0xcd}, {{0x01}, 2, 13}};
  const std::string ns = "01" + std::string(30, '0');
  const std::string name = "abcd" + std::string(60, '0') + ".2.13";
  REQUIRE(names::BlockPath("/r", address) == "/r/ucm-adapt-v1/" + ns + "/abc/" + name);
  address.partition.owner = OwnerTag{0xfe};
  REQUIRE(names::BlockPath("/r", address) ==
          "/r/ucm-adapt-v2/" + ns + "/abc/" + name + ".fe00000000000000");
}

TEST_CASE("a file is ours only if its name is exactly that of its directory's format") {
  const std::string block = "abc" + std::string(61, '0') + ".2.13";
  const std::string chunk = block + ".fe00000000000000";
  REQUIRE(names::IsStored(names::kTopV1, block, "abc"));
  REQUIRE(names::IsStored(names::kTopV2, chunk, "abc"));
  REQUIRE(!names::IsStored(names::kTopV1, chunk, "abc"));
  REQUIRE(!names::IsStored(names::kTopV2, chunk, "abd"));
  for (const std::string& other : {block, block + ".", chunk + "0", chunk + ".bak"}) {
    REQUIRE(!names::IsStored(names::kTopV2, other, "abc"));
  }
}

}  // namespace ucm::testing
