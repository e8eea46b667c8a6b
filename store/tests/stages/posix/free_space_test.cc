// What the collector does when the disk fills before the capacity.
#include <cerrno>

#include "stages/posix/capacity/space_limit.h"
#include "stages/posix/capacity_fixture.h"

namespace ucm::testing {
namespace {

// A store of 1,000 bytes with a capacity of 2,000, which evicts down to its limit at once.
struct SpaceModel {
  // Lets the time pass in steps of a second. `free_bytes` gives the free space for a size.
  void Run(Clock::duration time, const std::function<double(double)>& free_bytes) {
    for (const auto until = now + time; now < until; now += 1s) {
      used = std::min(used, rule.Update({now, 2000, used, free_bytes(used)}));
    }
  }

  const capacity::Timing timing{3s};
  Clock::time_point now = Clock::now();
  capacity::SpaceLimit rule{timing, 0, now};
  double used = 1000;
};

}  // namespace

TEST_CASE("the store keeps a twentieth of its reach free and shrinks no further") {
  SpaceModel model;
  model.Run(1h, [](double used) { return 1000 - used; });
  REQUIRE(model.used == doctest::Approx(950));
  REQUIRE_FALSE(model.rule.is_at_floor());
}

TEST_CASE("a disk that stays full takes a tenth at a time and never more than half") {
  SpaceModel model;
  const auto none = [](double) { return 0.0; };
  model.Run(10s, none);
  REQUIRE(model.used == doctest::Approx(900));
  model.Run(24h, none);
  REQUIRE(model.used == doctest::Approx(500));
  REQUIRE(model.rule.is_at_floor());
}

TEST_CASE("a store that has been content with less gives way again") {
  SpaceModel model;
  model.Run(15min, [](double used) { return std::max(600 - used, 0.0); });
  model.Run(5min, [](double used) { return std::max(400 - used, 0.0); });
  REQUIRE(model.used == doctest::Approx(380));
}

TEST_CASE("a second refusal at the same size holds the store below it for a while") {
  SpaceModel model;
  const auto limit = [&](Clock::duration later, double used, bool was_refused) {
    return model.rule.Update({model.now + later, 2000, used, 1e9, was_refused});
  };
  REQUIRE(limit(0s, 1000, true) == doctest::Approx(950));
  REQUIRE(limit(1s, 930, true) == 2000);
  REQUIRE(limit(20s, 1000, true) == doctest::Approx(950));
  REQUIRE(limit(9min, 930, false) == doctest::Approx(950));
  REQUIRE(limit(11min, 930, false) == 2000);
}

TEST_CASE("refusals that eviction does not cure cost the store one twentieth") {
  SpaceModel model;
  double limit = 0;
  for (const auto until = model.now + 1h; model.now < until; model.now += 1s) {
    limit = model.rule.Update({model.now, 2000, model.used, 1e9, true});
    model.used = std::min(model.used, limit);
  }
  REQUIRE(model.used == doctest::Approx(950));
  REQUIRE(limit == 2000);
}

TEST_CASE("one writer's refusals do not keep the others from filling the store") {
  SpaceModel model;
  for (const auto until = model.now + 5min; model.now < until; model.now += 1s) {
    model.used =
        std::min(model.used + 10, model.rule.Update({model.now, 2000, model.used, 1e9, true}));
  }
  REQUIRE(model.used == 2000);
}

TEST_CASE("a restart on a disk that stays full takes no more of the store") {
  CappedFixture fixture(1000);
  fixture.options.lease_timeout = 60ms;
  fixture.Plant(0, 99);
  fixture.WriteLease(Encode(capacity::Report{.peak_bytes = 200 * kFile}));
  const auto store = fixture.Open(std::make_shared<SmallDisk>(fixture.root));
  REQUIRE_EVENTUALLY(fixture.Lease().obstacle == capacity::Report::kNoSpace);
  REQUIRE(fixture.Stored() >= 98);
}

TEST_CASE("a store that was emptied does not inherit its old peak") {
  const capacity::Timing timing{3s};
  capacity::SpaceLimit rule(timing, 1000, Clock::now());
  REQUIRE(rule.Update({Clock::now(), 2000, 0, 100}) == doctest::Approx(95));
}

TEST_CASE("a small disk is kept nearly full and every save succeeds") {
  CappedFixture fixture(10'000);
  const auto disk = std::make_shared<SmallDisk>(fixture.root);
  disk->disk_files = 200;
  const auto store = fixture.Open(disk);
  const Counters& counters = fixture.CountersOf(*store);
  REQUIRE_EVENTUALLY(counters.disk_limit_bytes == 190 * kFile);
  for (size_t chain : Range(20)) {
    fixture.Save(*store, fixture.Chain(20 * chain, 20));
    REQUIRE(fixture.Stored() <= 200);
  }
  REQUIRE(fixture.Stored() >= 170);
  REQUIRE(fixture.Stored(380, 20) == 20);
  disk->disk_files = 100'000;
  REQUIRE_EVENTUALLY(counters.disk_limit_bytes == 0);
  REQUIRE(counters.limit_bytes == 10'000 * kFile);
}

TEST_CASE("saves fail at once and name the cause when others keep the disk full") {
  CappedFixture fixture(1000);
  fixture.options.lease_timeout = 60ms;
  fixture.Plant(0, 200);
  const auto disk = std::make_shared<SmallDisk>(fixture.root);
  const auto store = fixture.Open(disk);
  REQUIRE_EVENTUALLY(fixture.Lease().obstacle == capacity::Report::kNoSpace);
  REQUIRE(fixture.Stored() >= 98);
  const auto save = store->Dump(fixture.Chain(1000, 5), 24h);
  REQUIRE(Await(save) == Outcomes(5, kFailed));
  REQUIRE(store->CheckHealth().detail == StartingWith("the disk has no space left"));
  disk->disk_files = 1000;
  REQUIRE_EVENTUALLY(Await(store->Dump(fixture.Chain(1000, 1), 60s)) == Outcomes{kOk});
  REQUIRE(store->CheckHealth().state == Health::State::kOk);
}

TEST_CASE("another process's refusal by a quota makes the collector give way") {
  CappedFixture fixture(1000);
  fixture.Plant(0, 200);
  const auto holder = fixture.Open();
  fixture.AwaitCollector();
  fixture.Reopen();
  REQUIRE_EVENTUALLY(fixture.CountersOf(*fixture.store).used_bytes > 0);
  fixture.faults->Inject("write", {.error = EDQUOT});
  REQUIRE(Await(fixture.store->Dump(fixture.Chain(1000, 1), 60s)) == Outcomes{kFailed});
  REQUIRE(fixture.store->CheckHealth().detail == EndingWith("Disk quota exceeded"));
  fixture.faults->Heal();
  REQUIRE_EVENTUALLY(fixture.Stored() <= 190);
  REQUIRE_EVENTUALLY(fixture.CountersOf(*holder).disk_limit_bytes == 0);
  fixture.Save(fixture.Chain(1000, 50));
  REQUIRE(fixture.Stored() >= 230);
}

}  // namespace ucm::testing
