#include <cerrno>

#include "store_fixture.h"

namespace ucm::testing {
namespace {

constexpr auto kStalled = Health::State::kStalled, kFailing = Health::State::kFailing;

struct ProbedRig : Rig {
  explicit ProbedRig(Clock::duration cooldown = 0s)
      : Rig([&](PosixOptions& o) {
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
  ProbedRig rig(1ms);
  rig.faults->Inject("ping", {.error = EIO});
  CHECK(rig.Becomes(kStalled) && rig.Lookup({0})->Error().ends_with("Input/output error"));
  rig.faults->Heal();
  CHECK(rig.Becomes(Health::State::kOk));
  rig.faults->Inject("ping", {.error = EIO});
  CHECK(rig.Becomes(kStalled));
  rig.faults->Heal();
  CHECK(rig.StillStalledAfterGoodProbes());
}

TEST(TheErrorsOfAnOutageEndWithIt) {
  Rig rig([](PosixOptions& o) { o.health = {2ms, 30s, 1000, 1000, 0, 60s, 0s, 0s, 1, 0s}; });
  rig.faults->Inject("*", {.error = EIO});
  CHECK(Await(rig.Dump({0})) == Outcomes{kFailed});
  CHECK(Eventually([&] { return rig.store->CheckHealth().detail.starts_with("cannot reach"); }));
  rig.faults->Heal();
  CHECK(Eventually([&] { return rig.State() == Health::State::kOk; }));
}

TEST(ARunOfReadErrorsOpensTheBreakerButAFewDoNot) {
  ProbedRig rig(24h);
  Await(rig.Dump(Range(40)));
  for (int round = 0; round < 3; ++round) {
    rig.faults->Inject("read", {.error = EIO});
    Await(rig.Load(Range(10)));
    rig.faults->Heal();
    CHECK(Await(rig.Load({0})) == Outcomes{kOk});
  }
  rig.faults->Inject("read", {.error = EIO});
  Await(rig.Load(Range(40)));
  CHECK(rig.StillStalledAfterGoodProbes());
}

TEST(FilesThatAreSoundButUnusableDoNotOpenTheBreaker) {
  ProbedRig rig(24h);
  Await(rig.Dump(Range(40)));
  const Slots other(Slots::Sizes{{20000}});
  CHECK(Await(rig.store->Load(rig.Between(other, Range(40)), 60s)) == Outcomes(40, kFailed));
  CHECK(rig.State() == Health::State::kOk);
}

TEST(AFullDiskNeverOpensTheBreaker) {
  ProbedRig rig(24h);
  Await(rig.Dump({63}));
  rig.faults->Inject("write", {.error = ENOSPC});
  CHECK(Await(rig.Dump(Range(40))) == Outcomes(40, kFailed));
  CHECK(rig.State() == kFailing && Await(rig.Load({63})) == Outcomes{kOk});
}

TEST(ReadsThatHangWhileMetadataAnswersAreFoundOutAndDropped) {
  ProbedRig rig;
  Await(rig.Dump({0}));
  rig.faults->Inject("read", {.hang = true});
  const auto task = rig.Load({0}, 24h);
  CHECK(rig.Becomes(kStalled) && task->Outcomes() == Outcomes{kDropped});
  rig.faults->Heal();
  CHECK(rig.Becomes(Health::State::kOk) && rig.target.Untouched(0));
}

}  // namespace ucm::testing
