// Fragmentation of the buffer pool.
#include "stages/buffer_pool.h"

#include <random>

#include "store_fixture.h"

namespace ucm::testing {

TEST_CASE("a pool with two buffer sizes never fragments into single pages") {
  constexpr size_t kPage = 4096, kSizes[] = {129 * kPage, 203 * kPage}, kBudget = 10'000 * kPage;
  BufferPool pool(kBudget);
  for (size_t size : kSizes) pool.Prepare(size, HostDevice());
  std::minstd_rand random;
  std::vector<BufferPool::ScatteredBuffer> held;
  for (int round = 0; round < 20'000; ++round) {
    const size_t size = kSizes[random() % 2];
    BufferPool::ScatteredBuffer buffer;
    while (!(buffer = pool.TryAcquireScattered(size, 0s)))
      held.erase(held.begin() + random() % held.size());
    REQUIRE(buffer->segments.size() <= 2 + 16 * size / kSizes[0]);
    held.push_back(buffer);
  }
  size_t bytes = 0;
  for (const auto& buffer : held) bytes += buffer->size;
  REQUIRE(bytes > kBudget / 10 * 9);
  held.clear();
  REQUIRE(pool.TryAcquireScattered(kBudget, 0s)->segments.size() == 1);
}

}  // namespace ucm::testing
