// What the Mooncake stage does beyond stage_test.cc, when its remote or its files misbehave.
#include "store_fixture.h"

namespace ucm::testing {
namespace {

using enum Remote::Call;

struct MooncakeRig : Rig {
  explicit MooncakeRig(bool files, const std::function<void(PosixOptions&)>& adjust = {})
      : Rig(adjust) {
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
  MooncakeRig rig(false, [](PosixOptions& options) { options.buffer_bytes = 16 << 20; });
  CHECK(Await(rig.Dump(Range(64))) == Outcomes(64, kOk));
  rig.Hang(kGet);
  const auto load = rig.Load(Range(64));
  rig.Hang({});
  CHECK(Await(load) == Outcomes(64, kOk));
  for (size_t block : Range(64)) CHECK(rig.target.Holds(block, block));
  CHECK(rig.remote->Calls(kGet) <= 5);
  const size_t finds = rig.remote->Calls(kFind);
  CHECK(Await(rig.Lookup(Range(64))) == Outcomes(64, kOk));
  CHECK(rig.remote->Calls(kFind) == finds + 1);
  CHECK(!rig.remote->With([](auto& state) { return state.stray_bytes; }));
}

TEST(MooncakeMovesABlockLargerThanTheBufferBudget) {
  MooncakeRig rig(true, [](PosixOptions& options) { options.buffer_bytes = 1; });
  CHECK(Await(rig.Dump(Range(8))) == Outcomes(8, kOk));
  CHECK(Await(rig.Load(Range(8))) == Outcomes(8, kOk));
  rig.Reopen();
  CHECK(Await(rig.Load(Range(8))) == Outcomes(8, kOk));
}

TEST(MooncakeGetThatReturnsLateLandsNowhere) {
  MooncakeRig rig(false);
  Await(rig.Dump({0, 1}));
  rig.Hang(kGet);
  const auto late = rig.Load({0});
  CHECK(Eventually([&] { return rig.remote->Calls(kGet) == 1; }));
  late->Cancel();
  CHECK(late->Released());
  CHECK(Await(rig.Load({1}, 20ms)) == Outcomes{kExpired});
  rig.Hang({});
  rig.store.reset();
  CHECK(rig.target.Untouched(0) && rig.target.Untouched(1));
}

TEST(MooncakePutsThatHangReleaseTheSlotsAndSpareLoads) {
  MooncakeRig rig(false);
  Await(rig.Dump({0}));
  rig.Hang(kPut);
  const auto dump = rig.Dump({1, 2});
  CHECK(Eventually([&] { return dump->Released(); }) && !dump->Done());
  CHECK(Await(rig.Load({0})) == Outcomes{kOk});
}

TEST(MooncakeAloneDropsItsWorkInAnOutage) {
  MooncakeRig rig(false);
  Await(rig.Dump({0}));
  rig.SetOutage("the master is gone");
  for (const auto& task : {rig.Lookup({0}), rig.Load({0}), rig.Dump({1})}) {
    CHECK(task->Outcomes() == Outcomes{kDropped} && task->Error() == "the master is gone");
  }
  CHECK(rig.State() == Health::State::kStalled);
  rig.SetOutage("");
  CHECK(Await(rig.Load({0})) == Outcomes{kOk});
}

TEST(MooncakeHitsSpareTheFilesAndAMissIsRefilledFromThem) {
  MooncakeRig rig(true);
  Await(rig.Dump({0, 1}));
  CHECK(rig.Files().size() == 2 && rig.Values() == 2);
  rig.remote->With([](auto& state) { state.values.erase(state.values.begin()); });
  CHECK(Await(rig.Lookup({0, 1, 2}, true)) == Outcomes{kOk, kOk, kMissing});
  CHECK(Await(rig.Load({0, 1})) == Outcomes(2, kOk));
  CHECK(rig.Of("mooncake").loaded_blocks == 1 && rig.Of("posix").loaded_blocks == 1);
  CHECK(Eventually([&] { return rig.Values() == 2; }));
  Slots again;
  CHECK(Await(rig.store->Load(rig.Between(again, {0, 1}), 60s)) == Outcomes(2, kOk));
  CHECK(again.Holds(0, 0) && again.Holds(1, 1) && rig.faults->Calls("read") == 1);
}

TEST(MooncakeFaultsAreMadeUpForByTheFilesAndReported) {
  for (const Remote::Call call : {kFind, kGet, kPut}) {
    MooncakeRig rig(true);
    rig.remote->With([&](auto& state) { state.failing = call; });
    CHECK(Await(rig.Dump({0})) == Outcomes{kOk} && Await(rig.Lookup({0})) == Outcomes{kOk});
    CHECK(Await(rig.Load({0})) == Outcomes{kOk} && rig.target.Holds(0, 0));
    CHECK(rig.State() == Health::State::kFailing && rig.Of("mooncake").errors > 0);
    CHECK(rig.store->TakeNotices() == std::vector<std::string>{"injected"});
  }
}

TEST(MooncakeLoadUnderWayFallsBackWhenTheOutageBegins) {
  MooncakeRig rig(true);
  Await(rig.Dump({0}));
  rig.Hang(kGet);
  const auto load = rig.Load({0});
  CHECK(Eventually([&] { return rig.remote->Calls(kGet) == 1; }));
  rig.SetOutage("the master is gone");
  CHECK(Await(load) == Outcomes{kOk} && rig.target.Holds(0, 0));
  CHECK(Await(rig.Dump({1})) == Outcomes{kOk} && rig.Files().size() == 2);
  CHECK(rig.State() == Health::State::kFailing && rig.store->TakeNotices().size() == 1);
}

TEST(MooncakeServesWhileTheFilesAreStuck) {
  MooncakeRig rig(true, [](PosixOptions& options) { options.health.probe_interval = 5ms; });
  rig.faults->Inject("*", {.hang = true});
  CHECK(Await(rig.Dump({0})) == Outcomes{kOk});
  CHECK(Await(rig.Lookup({0, 1})) == Outcomes{kOk, kMissing});
  CHECK(Await(rig.Load({0})) == Outcomes{kOk} && rig.target.Holds(0, 0));
  CHECK(rig.State() == Health::State::kFailing);
  CHECK(rig.Of("posix").stalled && !rig.Of("mooncake").stalled);
  rig.SetOutage("the master is gone");
  CHECK(rig.State() == Health::State::kStalled);
}

TEST(MooncakeIsToldOfAUseThatMovedNoBytes) {
  MooncakeRig rig(false);
  rig.store->Touch(rig.partition, {HashOf(0)}, {WallTimeNs()});
  CHECK(Eventually([&] { return rig.remote->Calls(kFind) == 1; }));
}

}  // namespace ucm::testing
