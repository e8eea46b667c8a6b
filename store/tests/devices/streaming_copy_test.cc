#include "devices/streaming_copy.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace ucm {
namespace {

TEST_CASE("a streaming copy writes exactly its bytes, at every alignment") {
  std::vector<std::byte> source(32768);
  std::minstd_rand random;
  std::ranges::generate(source, [&] { return static_cast<std::byte>(random() % 255 + 1); });
  for (const size_t size : {0, 1, 1023, 1024, 1087, 4096, 8191, 8192, 8256, 16384, 20011}) {
    for (size_t to = 0; to <= 64; ++to) {
      const size_t from = to * 7 % 64;
      std::vector<std::byte> target(size + 256), expected(target.size());
      std::copy_n(&source[from], size, &expected[to]);
      StreamingCopy(&target[to], &source[from], size);
      FinishStreamingCopies();
      REQUIRE_MESSAGE(target == expected, size, " bytes at the offset ", to);
    }
  }
}

}  // namespace
}  // namespace ucm
