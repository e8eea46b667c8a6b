// When the circuit breaker of the Posix stage opens and closes.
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

  Health::State StateAfterGoodProbes() {
    const size_t pings = faults->Calls("ping");
    REQUIRE_EVENTUALLY(faults->Calls("ping") > pings + 20);
    return State();
  }
};

}  // namespace

TEST_CASE("failed probes open the breaker and a second outage has a longer cooldown") {
  ProbedFixture fixture(1ms);
  fixture.faults->Inject("ping", {.error = EIO});
  REQUIRE_EVENTUALLY(fixture.State() == kStalled);
  REQUIRE(fixture.Lookup({0})->Error() == EndingWith("Input/output error"));
  fixture.faults->Heal();
  REQUIRE_EVENTUALLY(fixture.State() == Health::State::kOk);
  fixture.faults->Inject("ping", {.error = EIO});
  REQUIRE_EVENTUALLY(fixture.State() == kStalled);
  fixture.faults->Heal();
  REQUIRE(fixture.StateAfterGoodProbes() == kStalled);
}

TEST_CASE("the errors of an outage end with it") {
  StoreFixture fixture(
      [](PosixOptions& o) { o.health = {2ms, 30s, 1000, 1000, 0, 60s, 0s, 0s, 1, 0s}; });
  fixture.faults->Inject("*", {.error = EIO});
  REQUIRE(Await(fixture.Dump({0})) == Outcomes{kFailed});
  REQUIRE_EVENTUALLY(fixture.store->CheckHealth().detail == StartingWith("cannot reach"));
  fixture.faults->Heal();
  REQUIRE_EVENTUALLY(fixture.State() == Health::State::kOk);
}

TEST_CASE("a run of read errors opens the breaker but a few do not") {
  ProbedFixture fixture(24h);
  Await(fixture.Dump(Range(40)));
  for (int round = 0; round < 3; ++round) {
    fixture.faults->Inject("read", {.error = EIO});
    Await(fixture.Load(Range(10)));
    fixture.faults->Heal();
    REQUIRE(Await(fixture.Load({0})) == Outcomes{kOk});
  }
  fixture.faults->Inject("read", {.error = EIO});
  Await(fixture.Load(Range(40)));
  REQUIRE(fixture.StateAfterGoodProbes() == kStalled);
}

TEST_CASE("intact files of another layout do not open the breaker") {
  ProbedFixture fixture(24h);
  Await(fixture.Dump(Range(40)));
  const Slots other(Slots::Sizes{{20000}});
  REQUIRE(Await(fixture.store->Load(fixture.TransferOf(other, Range(40)), 60s)) ==
          Outcomes(40, kFailed));
  REQUIRE(fixture.State() == Health::State::kOk);
}

TEST_CASE("a full disk never opens the breaker") {
  ProbedFixture fixture(24h);
  Await(fixture.Dump({63}));
  fixture.faults->Inject("write", {.error = ENOSPC});
  REQUIRE(Await(fixture.Dump(Range(40))) == Outcomes(40, kFailed));
  REQUIRE(fixture.State() == kFailing);
  REQUIRE(Await(fixture.Load({63})) == Outcomes{kOk});
}

TEST_CASE("reads that hang while metadata answers are found out and dropped") {
  ProbedFixture fixture;
  Await(fixture.Dump({0}));
  fixture.faults->Inject("read", {.hang = true});
  const auto task = fixture.Load({0}, 24h);
  REQUIRE_EVENTUALLY(fixture.State() == kStalled);
  REQUIRE(task->Outcomes() == Outcomes{kDropped});
  fixture.faults->Heal();
  REQUIRE_EVENTUALLY(fixture.State() == Health::State::kOk);
  REQUIRE(fixture.target.Untouched(0));
}

}  // namespace ucm::testing
