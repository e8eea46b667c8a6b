// What only the Mooncake stage does, mostly when its remote or its files fail. conformance_test.cc
// tests what all stages share.
#include "stages/chunk_transfers.h"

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

TEST_CASE("Mooncake calls are batched and on registered buffers") {
  MooncakeFixture fixture(false, [](PosixOptions& options) { options.buffer_bytes = 16 << 20; });
  REQUIRE(Await(fixture.Dump(Range(64))) == Outcomes(64, kOk));
  fixture.Hang(kGet);
  const auto load = fixture.Load(Range(64));
  fixture.Hang({});
  REQUIRE(Await(load) == Outcomes(64, kOk));
  for (size_t block : Range(64)) {
    CAPTURE(block);
    REQUIRE(fixture.target.Holds(block, block));
  }
  REQUIRE(fixture.remote->Calls(kGet) <= 5);
  const size_t finds = fixture.remote->Calls(kFind);
  REQUIRE(Await(fixture.Lookup(Range(64))) == Outcomes(64, kOk));
  REQUIRE(fixture.remote->Calls(kFind) == finds + 1);
  REQUIRE_FALSE(fixture.remote->With([](auto& state) { return state.stray_bytes; }));
}

TEST_CASE("Mooncake moves a block larger than the buffer budget") {
  MooncakeFixture fixture(true, [](PosixOptions& options) { options.buffer_bytes = 1; });
  REQUIRE(Await(fixture.Dump(Range(8))) == Outcomes(8, kOk));
  REQUIRE(Await(fixture.Load(Range(8))) == Outcomes(8, kOk));
  fixture.Reopen();
  REQUIRE(Await(fixture.Load(Range(8))) == Outcomes(8, kOk));
}

TEST_CASE("Mooncake: a get that returns late touches no slot") {
  MooncakeFixture fixture(false);
  Await(fixture.Dump({0, 1}));
  fixture.Hang(kGet);
  const auto late = fixture.Load({0});
  REQUIRE_EVENTUALLY(fixture.remote->Calls(kGet) == 1);
  late->Cancel();
  REQUIRE(late->Released());
  REQUIRE(Await(fixture.Load({1}, 20ms)) == Outcomes{kExpired});
  fixture.Hang({});
  fixture.store.reset();
  REQUIRE(fixture.target.Untouched(0));
  REQUIRE(fixture.target.Untouched(1));
}

TEST_CASE("Mooncake: puts that hang release their slots and do not block loads") {
  MooncakeFixture fixture(false);
  Await(fixture.Dump({0}));
  fixture.Hang(kPut);
  const auto dump = fixture.Dump({1, 2});
  REQUIRE_EVENTUALLY(dump->Released());
  REQUIRE_FALSE(dump->Done());
  REQUIRE(Await(fixture.Load({0})) == Outcomes{kOk});
}

TEST_CASE("Mooncake alone drops its work in an outage") {
  MooncakeFixture fixture(false);
  Await(fixture.Dump({0}));
  fixture.SetOutage("the master is gone");
  for (const auto& task : {fixture.Lookup({0}), fixture.Load({0}), fixture.Dump({1})}) {
    REQUIRE(task->Outcomes() == Outcomes{kDropped});
    REQUIRE(task->Error() == "the master is gone");
  }
  REQUIRE(fixture.State() == Health::State::kStalled);
  fixture.SetOutage("");
  REQUIRE(Await(fixture.Load({0})) == Outcomes{kOk});
}

TEST_CASE("Mooncake: a hit reads no file and a miss is refilled from the files") {
  MooncakeFixture fixture(true);
  Await(fixture.Dump({0, 1}));
  REQUIRE(fixture.Files().size() == 2);
  REQUIRE(fixture.Values() == 2);
  fixture.remote->With([](auto& state) { state.values.erase(state.values.begin()); });
  REQUIRE(Await(fixture.Lookup({0, 1, 2}, true)) == Outcomes{kOk, kOk, kMissing});
  REQUIRE(Await(fixture.Load({0, 1})) == Outcomes(2, kOk));
  REQUIRE(fixture.Of("mooncake").loaded_blocks == 1);
  REQUIRE(fixture.Of("posix").loaded_blocks == 1);
  REQUIRE_EVENTUALLY(fixture.Values() == 2);
  Slots again;
  REQUIRE(Await(fixture.store->Load(fixture.TransferOf(again, {0, 1}), 60s)) == Outcomes(2, kOk));
  REQUIRE(again.Holds(0, 0));
  REQUIRE(again.Holds(1, 1));
  REQUIRE(fixture.faults->Calls("read") == 1);
}

TEST_CASE("Mooncake faults are made up for by the files and reported") {
  for (const Remote::Call call : {kFind, kGet, kPut}) {
    CAPTURE(call);
    MooncakeFixture fixture(true);
    fixture.remote->With([&](auto& state) { state.failing = call; });
    REQUIRE(Await(fixture.Dump({0})) == Outcomes{kOk});
    REQUIRE(Await(fixture.Lookup({0})) == Outcomes{kOk});
    REQUIRE(Await(fixture.Load({0})) == Outcomes{kOk});
    REQUIRE(fixture.target.Holds(0, 0));
    REQUIRE(fixture.State() == Health::State::kFailing);
    REQUIRE(fixture.Of("mooncake").errors > 0);
    REQUIRE(fixture.store->TakeNotices() == std::vector<std::string>{"injected"});
  }
}

TEST_CASE("Mooncake: a running load falls back to the files when an outage begins") {
  MooncakeFixture fixture(true);
  Await(fixture.Dump({0}));
  fixture.Hang(kGet);
  const auto load = fixture.Load({0});
  REQUIRE_EVENTUALLY(fixture.remote->Calls(kGet) == 1);
  fixture.SetOutage("the master is gone");
  REQUIRE(Await(load) == Outcomes{kOk});
  REQUIRE(fixture.target.Holds(0, 0));
  REQUIRE(Await(fixture.Dump({1})) == Outcomes{kOk});
  REQUIRE(fixture.Files().size() == 2);
  REQUIRE(fixture.State() == Health::State::kFailing);
  REQUIRE(fixture.store->TakeNotices().size() == 1);
}

TEST_CASE("Mooncake serves while the files are stuck") {
  MooncakeFixture fixture(true, [](PosixOptions& options) { options.health.probe_interval = 5ms; });
  fixture.faults->Inject("*", {.hang = true});
  REQUIRE(Await(fixture.Dump({0})) == Outcomes{kOk});
  REQUIRE(Await(fixture.Lookup({0, 1})) == Outcomes{kOk, kMissing});
  REQUIRE(Await(fixture.Load({0})) == Outcomes{kOk});
  REQUIRE(fixture.target.Holds(0, 0));
  REQUIRE(fixture.State() == Health::State::kFailing);
  REQUIRE(fixture.Of("posix").stalled);
  REQUIRE_FALSE(fixture.Of("mooncake").stalled);
  fixture.SetOutage("the master is gone");
  REQUIRE(fixture.State() == Health::State::kStalled);
}

TEST_CASE("Mooncake is told of a use that moved no bytes") {
  MooncakeFixture fixture(false);
  fixture.store->Touch({fixture.partition, {HashOf(0)}, {WallTimeNs()}});
  REQUIRE_EVENTUALLY(fixture.remote->Calls(kFind) == 1);
}

TEST_CASE("Mooncake removes a chunk that lacks blocks only if its size cannot show that") {
  MooncakeFixture fixture(false);
  Await(DumpChunks(fixture, {{10, 6}}));
  REQUIRE(LoadChunks(fixture, {kWhole}) == Outcomes(16, kMissing));
  REQUIRE(fixture.Values() == 1);

  const Slots tiny(Slots::Sizes{{8}});
  Await(fixture.store->Dump(ChunksOf(fixture, tiny, {{26, 6}}), 60s));
  const Transfer whole = ChunksOf(fixture, tiny, {{16, 16}});
  REQUIRE(Await(fixture.store->Load(whole, 60s)) == Outcomes(16, kMissing));
  REQUIRE(fixture.Values() == 1);
  Await(fixture.store->Dump(whole, 60s));
  REQUIRE(Await(fixture.store->Load(whole, 60s)) == Outcomes(16, kOk));
}

}  // namespace ucm::testing
