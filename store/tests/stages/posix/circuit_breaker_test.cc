#include <cerrno>

#include "store_fixture.h"

namespace ucm::testing {
namespace {

constexpr auto kStalled = Health::State::kStalled, kFailing = Health::State::kFailing;

struct ProbedFixture : StoreFixture {
  explicit ProbedFixture(Clock::duration cooldown = 0s)
      : StoreFixture([&](PosixOptions& o) {
          o.health = {2ms, 500ms, 2, 8, 16, 60s, cooldown, 24h, 1e6, 24h};
        }) {}

  bool Becomes(Health::State state) {
    return Eventually([&] { return State() == state; });
  }
  bool StillStalledAfterGoodProbes() {
    const size_t pings = faults->Calls("ping");
    return Eventually([&] { return faults->Calls("ping") > pings + 20; }) && State() == kStalled;
  }
};

}  // namespace

TEST(FailedProbesOpenTheBreakerAndARelapseRestsLonger) {
  ProbedFixture fixture(1ms);
  fixture.faults->Inject("ping", {.error = EIO});
  CHECK(fixture.Becomes(kStalled) && fixture.Lookup({0})->Error().ends_with("Input/output error"));
  fixture.faults->Heal();
  CHECK(fixture.Becomes(Health::State::kOk));
  fixture.faults->Inject("ping", {.error = EIO});
  CHECK(fixture.Becomes(kStalled));
  fixture.faults->Heal();
  CHECK(fixture.StillStalledAfterGoodProbes());
}

TEST(TheErrorsOfAnOutageEndWithIt) {
  StoreFixture fixture(
      [](PosixOptions& o) { o.health = {2ms, 30s, 1000, 1000, 0, 60s, 0s, 0s, 1, 0s}; });
  fixture.faults->Inject("*", {.error = EIO});
  CHECK(Await(fixture.Dump({0})) == Outcomes{kFailed});
  CHECK(
      Eventually([&] { return fixture.store->CheckHealth().detail.starts_with("cannot reach"); }));
  fixture.faults->Heal();
  CHECK(Eventually([&] { return fixture.State() == Health::State::kOk; }));
}

TEST(ARunOfReadErrorsOpensTheBreakerButAFewDoNot) {
  ProbedFixture fixture(24h);
  Await(fixture.Dump(Range(40)));
  for (int round = 0; round < 3; ++round) {
    fixture.faults->Inject("read", {.error = EIO});
    Await(fixture.Load(Range(10)));
    fixture.faults->Heal();
    CHECK(Await(fixture.Load({0})) == Outcomes{kOk});
  }
  fixture.faults->Inject("read", {.error = EIO});
  Await(fixture.Load(Range(40)));
  CHECK(fixture.StillStalledAfterGoodProbes());
}

TEST(FilesThatAreSoundButUnusableDoNotOpenTheBreaker) {
  ProbedFixture fixture(24h);
  Await(fixture.Dump(Range(40)));
  const Slots other(Slots::Sizes{{20000}});
  CHECK(Await(fixture.store->Load(fixture.TransferOf(other, Range(40)), 60s)) ==
        Outcomes(40, kFailed));
  CHECK(fixture.State() == Health::State::kOk);
}

TEST(AFullDiskNeverOpensTheBreaker) {
  ProbedFixture fixture(24h);
  Await(fixture.Dump({63}));
  fixture.faults->Inject("write", {.error = ENOSPC});
  CHECK(Await(fixture.Dump(Range(40))) == Outcomes(40, kFailed));
  CHECK(fixture.State() == kFailing && Await(fixture.Load({63})) == Outcomes{kOk});
}

TEST(ReadsThatHangWhileMetadataAnswersAreFoundOutAndDropped) {
  ProbedFixture fixture;
  Await(fixture.Dump({0}));
  fixture.faults->Inject("read", {.hang = true});
  const auto task = fixture.Load({0}, 24h);
  CHECK(fixture.Becomes(kStalled) && task->Outcomes() == Outcomes{kDropped});
  fixture.faults->Heal();
  CHECK(fixture.Becomes(Health::State::kOk) && fixture.target.Untouched(0));
}

}  // namespace ucm::testing
