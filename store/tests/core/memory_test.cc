// How Memory turns fragments into runs, and what it rejects.
#include "store_fixture.h"

namespace ucm::testing {
namespace {

uintptr_t At(const std::vector<std::byte>& bytes, size_t offset) {
  return reinterpret_cast<uintptr_t>(bytes.data()) + offset;
}

}  // namespace

TEST_CASE("adjacent fragments are copied as one run but two blocks never are") {
  std::vector<std::byte> engine(48), buffer(48);
  Memory memory(HostDevice(),
                {{{At(engine, 0), 8, 24}, {At(engine, 8), 8, 24}}, {{At(engine, 16), 8, 24}}}, 2);
  std::vector<Device::Run> runs;
  memory.AppendRuns(0, {0, 2}, &buffer[24], runs);
  memory.AppendRuns(1, {0, 2}, &buffer[0], runs);
  REQUIRE(runs.size() == 2);
  REQUIRE(runs[0].size == 24);
  REQUIRE(runs[1].size == 24);
}

TEST_CASE("fragments that cannot be slots are rejected") {
  for (const Fragment& bad :
       {Fragment{0, 8, 8}, Fragment{64, 0, 8}, Fragment{64, 8, 4}, Fragment{64, 8, SIZE_MAX}}) {
    REQUIRE_THROWS_AS(Memory(HostDevice(), {{bad}}, 2), std::invalid_argument);
  }
}

TEST_CASE("revoked memory is never touched") {
  StoreFixture fixture;
  Await(fixture.Dump({0}));
  fixture.target.memory->Revoke();
  REQUIRE(Await(fixture.Load({0})) == Outcomes{kFailed});
  REQUIRE(fixture.target.Untouched(0));
}

}  // namespace ucm::testing
