#include "store_fixture.h"

namespace ucm::testing {
namespace {

uintptr_t At(const std::vector<std::byte>& bytes, size_t offset) {
  return reinterpret_cast<uintptr_t>(bytes.data()) + offset;
}

}  // namespace

TEST(AdjacentFragmentsAreCopiedAsOneButNotWithAnotherBlocks) {
  std::vector<std::byte> engine(48), buffer(48);
  Memory memory(HostDevice(),
                {{{At(engine, 0), 8, 24}, {At(engine, 8), 8, 24}}, {{At(engine, 16), 8, 24}}}, 2);
  std::vector<Device::Run> runs;
  memory.AppendRuns(0, {0, 2}, &buffer[24], runs);
  memory.AppendRuns(1, {0, 2}, &buffer[0], runs);
  CHECK(runs.size() == 2 && runs[0].size == 24 && runs[1].size == 24);
}

TEST(FragmentsThatCannotBeSlotsAreRejected) {
  for (const Fragment& bad :
       {Fragment{0, 8, 8}, Fragment{64, 0, 8}, Fragment{64, 8, 4}, Fragment{64, 8, SIZE_MAX}}) {
    CHECK(Throws<std::invalid_argument>([&] { Memory(HostDevice(), {{bad}}, 2); }));
  }
}

TEST(RevokedMemoryIsNeverTouched) {
  StoreFixture fixture;
  Await(fixture.Dump({0}));
  fixture.target.memory->Revoke();
  CHECK(Await(fixture.Load({0})) == Outcomes{kFailed});
  CHECK(fixture.target.Untouched(0));
}

}  // namespace ucm::testing
