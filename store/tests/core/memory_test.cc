// How Memory turns fragments into runs, and what it rejects.
#include "store_fixture.h"

namespace ucm::testing {
namespace {

uintptr_t At(const std::vector<std::byte>& bytes, size_t offset) {
  return reinterpret_cast<uintptr_t>(bytes.data()) + offset;
}

}  // namespace

TEST_CASE("adjacent fragments are copied as one run but two copies never are") {
  std::vector<std::byte> engine(48), buffer(48);
  Memory memory(HostDevice(),
                {{{At(engine, 0), 8, 24}, {At(engine, 8), 8, 24}}, {{At(engine, 16), 8, 24}}}, 2);
  std::vector<Device::Run> runs;
  memory.AppendRuns(std::vector<size_t>{0}, {0, 2}, {&buffer[24]}, runs);
  memory.AppendRuns(std::vector<size_t>{1}, {0, 2}, {&buffer[0]}, runs);
  REQUIRE(runs.size() == 2);
  REQUIRE(runs[0].size == 24);
  REQUIRE(runs[1].size == 24);
}

TEST_CASE("consecutive slots are one run, but two arrays that touch never are") {
  std::vector<std::byte> engine(64), buffer(96);
  Memory memory(HostDevice(), {{{At(engine, 0), 8, 8}}, {{At(engine, 32), 8, 8}}}, 4);
  const auto runs_of = [&](const std::vector<size_t>& slots, size_t blocks, size_t skipped) {
    std::vector<Device::Run> runs;
    memory.AppendRuns(slots, {0, 2}, {buffer.data(), blocks, skipped}, runs);
    std::vector<size_t> numbers;  // Each run's place in the engine and in the buffer, and its size.
    for (const Device::Run& run : runs) {
      numbers.insert(numbers.end(), {run.engine - At(engine, 0),
                                     static_cast<size_t>(run.buffer - buffer.data()), run.size});
    }
    return numbers;
  };
  REQUIRE(runs_of({0, 1, 2, 3}, 4, 0) == std::vector<size_t>{0, 0, 32, 32, 32, 32});
  REQUIRE(runs_of({2, 3, 0}, 6, 1) ==
          std::vector<size_t>{16, 8, 16, 0, 24, 8, 48, 56, 16, 32, 72, 8});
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
