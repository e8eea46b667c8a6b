// Writes leave most of the link to reads, and have all of it otherwise.
#include <thread>

#include "store_fixture.h"

namespace ucm::testing {
namespace {

// Returns whether the operation's calls reach that number, which they must not pass.
bool SettlesAt(FaultyFileSystem& faults, const std::string& operation, size_t calls) {
  const auto deadline = Clock::now() + 30s;
  while (faults.Calls(operation) < calls && Clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
  std::this_thread::sleep_for(50ms);
  return faults.Calls(operation) == calls;
}

TEST_CASE_FIXTURE(StoreFixture, "while a read runs, a quarter of the write threads do") {
  Await(Dump({0}));
  const size_t writes = faults->Calls("write"), reads = faults->Calls("read");
  faults->Inject("read", {.hang = true});
  faults->Inject("write", {.hang = true});
  const auto load = Load({0});
  REQUIRE(SettlesAt(*faults, "read", reads + 1));
  const auto dump = Dump({1, 2, 3, 4});
  CHECK(SettlesAt(*faults, "write", writes + 1));

  SUBCASE("and the others follow when it ends") {
    faults->Inject("read", {});
    CHECK(SettlesAt(*faults, "write", writes + 4));
  }
  SUBCASE("and a read that hangs does not stop them") { faults->Inject("write", {}); }
  faults->Inject("write", {});
  CHECK(Await(dump) == Outcomes(4, kOk));
}

}  // namespace
}  // namespace ucm::testing
