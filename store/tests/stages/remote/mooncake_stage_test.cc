// What the Mooncake stage does beyond stage_test.cc, when its remote or its files misbehave.
#include "store_fixture.h"

namespace ucm::testing {
namespace {

using enum Remote::Call;

struct MooncakeFixture : StoreFixture {
  explicit MooncakeFixture(bool files, const std::function<void(PosixOptions&)>& adjust = {})
      : StoreFixture(adjust) {
    mooncake = true;
    if (!files) options.roots.clear();
    Reopen();
  }

  void Hang(std::optional<Remote::Call> call) {
    remote->With([&](auto& state) { state.hanging = call; });
  }
  void SetOutage(const std::string& why) {
    remote->With([&](auto& state) { state.outage = why; });
  }
  size_t Values() {
    return remote->With([](auto& state) { return state.values.size(); });
  }
  const Counters& Of(const char* stage) { return *store->counters().at(stage); }
};

}  // namespace

TEST(MooncakeCallsAreBatchedAndOnRegisteredBuffers) {
  MooncakeFixture fixture(false, [](PosixOptions& options) { options.buffer_bytes = 16 << 20; });
  CHECK(Await(fixture.Dump(Range(64))) == Outcomes(64, kOk));
  fixture.Hang(kGet);
  const auto load = fixture.Load(Range(64));
  fixture.Hang({});
  CHECK(Await(load) == Outcomes(64, kOk));
  for (size_t block : Range(64)) CHECK(fixture.target.Holds(block, block));
  CHECK(fixture.remote->Calls(kGet) <= 5);
  const size_t finds = fixture.remote->Calls(kFind);
  CHECK(Await(fixture.Lookup(Range(64))) == Outcomes(64, kOk));
  CHECK(fixture.remote->Calls(kFind) == finds + 1);
  CHECK(!fixture.remote->With([](auto& state) { return state.stray_bytes; }));
}

TEST(MooncakeMovesABlockLargerThanTheBufferBudget) {
  MooncakeFixture fixture(true, [](PosixOptions& options) { options.buffer_bytes = 1; });
  CHECK(Await(fixture.Dump(Range(8))) == Outcomes(8, kOk));
  CHECK(Await(fixture.Load(Range(8))) == Outcomes(8, kOk));
  fixture.Reopen();
  CHECK(Await(fixture.Load(Range(8))) == Outcomes(8, kOk));
}

TEST(MooncakeGetThatReturnsLateLandsNowhere) {
  MooncakeFixture fixture(false);
  Await(fixture.Dump({0, 1}));
  fixture.Hang(kGet);
  const auto late = fixture.Load({0});
  CHECK(Eventually([&] { return fixture.remote->Calls(kGet) == 1; }));
  late->Cancel();
  CHECK(late->Released());
  CHECK(Await(fixture.Load({1}, 20ms)) == Outcomes{kExpired});
  fixture.Hang({});
  fixture.store.reset();
  CHECK(fixture.target.Untouched(0) && fixture.target.Untouched(1));
}

TEST(MooncakePutsThatHangReleaseTheSlotsAndSpareLoads) {
  MooncakeFixture fixture(false);
  Await(fixture.Dump({0}));
  fixture.Hang(kPut);
  const auto dump = fixture.Dump({1, 2});
  CHECK(Eventually([&] { return dump->Released(); }) && !dump->Done());
  CHECK(Await(fixture.Load({0})) == Outcomes{kOk});
}

TEST(MooncakeAloneDropsItsWorkInAnOutage) {
  MooncakeFixture fixture(false);
  Await(fixture.Dump({0}));
  fixture.SetOutage("the master is gone");
  for (const auto& task : {fixture.Lookup({0}), fixture.Load({0}), fixture.Dump({1})}) {
    CHECK(task->Outcomes() == Outcomes{kDropped} && task->Error() == "the master is gone");
  }
  CHECK(fixture.State() == Health::State::kStalled);
  fixture.SetOutage("");
  CHECK(Await(fixture.Load({0})) == Outcomes{kOk});
}

TEST(MooncakeHitsSpareTheFilesAndAMissIsRefilledFromThem) {
  MooncakeFixture fixture(true);
  Await(fixture.Dump({0, 1}));
  CHECK(fixture.Files().size() == 2 && fixture.Values() == 2);
  fixture.remote->With([](auto& state) { state.values.erase(state.values.begin()); });
  CHECK(Await(fixture.Lookup({0, 1, 2}, true)) == Outcomes{kOk, kOk, kMissing});
  CHECK(Await(fixture.Load({0, 1})) == Outcomes(2, kOk));
  CHECK(fixture.Of("mooncake").loaded_blocks == 1 && fixture.Of("posix").loaded_blocks == 1);
  CHECK(Eventually([&] { return fixture.Values() == 2; }));
  Slots again;
  CHECK(Await(fixture.store->Load(fixture.TransferOf(again, {0, 1}), 60s)) == Outcomes(2, kOk));
  CHECK(again.Holds(0, 0) && again.Holds(1, 1) && fixture.faults->Calls("read") == 1);
}

TEST(MooncakeFaultsAreMadeUpForByTheFilesAndReported) {
  for (const Remote::Call call : {kFind, kGet, kPut}) {
    MooncakeFixture fixture(true);
    fixture.remote->With([&](auto& state) { state.failing = call; });
    CHECK(Await(fixture.Dump({0})) == Outcomes{kOk} && Await(fixture.Lookup({0})) == Outcomes{kOk});
    CHECK(Await(fixture.Load({0})) == Outcomes{kOk} && fixture.target.Holds(0, 0));
    CHECK(fixture.State() == Health::State::kFailing && fixture.Of("mooncake").errors > 0);
    CHECK(fixture.store->TakeNotices() == std::vector<std::string>{"injected"});
  }
}

TEST(MooncakeLoadUnderWayFallsBackWhenTheOutageBegins) {
  MooncakeFixture fixture(true);
  Await(fixture.Dump({0}));
  fixture.Hang(kGet);
  const auto load = fixture.Load({0});
  CHECK(Eventually([&] { return fixture.remote->Calls(kGet) == 1; }));
  fixture.SetOutage("the master is gone");
  CHECK(Await(load) == Outcomes{kOk} && fixture.target.Holds(0, 0));
  CHECK(Await(fixture.Dump({1})) == Outcomes{kOk} && fixture.Files().size() == 2);
  CHECK(fixture.State() == Health::State::kFailing && fixture.store->TakeNotices().size() == 1);
}

TEST(MooncakeServesWhileTheFilesAreStuck) {
  MooncakeFixture fixture(true, [](PosixOptions& options) { options.health.probe_interval = 5ms; });
  fixture.faults->Inject("*", {.hang = true});
  CHECK(Await(fixture.Dump({0})) == Outcomes{kOk});
  CHECK(Await(fixture.Lookup({0, 1})) == Outcomes{kOk, kMissing});
  CHECK(Await(fixture.Load({0})) == Outcomes{kOk} && fixture.target.Holds(0, 0));
  CHECK(fixture.State() == Health::State::kFailing);
  CHECK(fixture.Of("posix").stalled && !fixture.Of("mooncake").stalled);
  fixture.SetOutage("the master is gone");
  CHECK(fixture.State() == Health::State::kStalled);
}

TEST(MooncakeIsToldOfAUseThatMovedNoBytes) {
  MooncakeFixture fixture(false);
  fixture.store->Touch(fixture.partition, {HashOf(0)}, {WallTimeNs()});
  CHECK(Eventually([&] { return fixture.remote->Calls(kFind) == 1; }));
}

}  // namespace ucm::testing
