// Every lost save has a cause, in its task and in the store's health.
#include <cerrno>

#include "stages/posix/capacity_fixture.h"

namespace ucm::testing {
namespace {

void RequireCause(Store& store, const std::shared_ptr<Task>& save, const std::string& cause) {
  save->Wait();
  REQUIRE(save->Error() == Containing(cause));
  const Health health = store.CheckHealth();
  REQUIRE(health.state == Health::State::kFailing);
  REQUIRE(health.detail == Containing(cause));
}

}  // namespace

TEST_CASE("a writer without a fresh report stops after its allowance and says so") {
  for (size_t cache_bytes : {0, 1 << 20}) {
    CAPTURE(cache_bytes);
    CappedFixture fixture(51'200);
    fixture.options.lease_timeout = 1h;
    fixture.cache_bytes = cache_bytes;
    // An old report promises nothing, however much room it shows.
    fixture.WriteLease(
        Encode(capacity::Report{.holder = 5, .room_bytes = 1u << 30, .processes = 1}));
    fixture.Reopen();
    fixture.Save(fixture.Chain(0, 5));  // A 256th of 2.5% of the capacity.
    RequireCause(*fixture.store, fixture.store->Dump(fixture.Chain(5, 50), 500ms),
                 "no fresh report");
    REQUIRE(fixture.Stored() == 5);
  }
}

TEST_CASE("a writer waits for a collector that has fallen behind and says so") {
  CappedFixture fixture(100);
  fixture.options.lease_timeout = 3s;
  fixture.Plant(0, 98);
  fixture.faults->Inject("unlink", {.hang = true});
  fixture.Reopen();
  fixture.AwaitCollector();
  RequireCause(*fixture.store, fixture.store->Dump(fixture.Chain(100, 50), 1s),
               "waiting for the collector");
  REQUIRE(fixture.Stored() <= 104);
  fixture.faults->Heal();
  fixture.Save(fixture.Chain(100, 50));
  REQUIRE_EVENTUALLY(fixture.State() == Health::State::kOk);
}

TEST_CASE("saves fail at once if the collector may not remove files") {
  CappedFixture fixture(100);
  fixture.options.lease_timeout = 100ms;
  fixture.Plant(0, 150);
  fixture.faults->Inject("unlink", {.error = EACCES});
  fixture.Reopen();
  REQUIRE_EVENTUALLY(fixture.Lease().obstacle == capacity::Report::kCannotEvict);
  RequireCause(*fixture.store, fixture.store->Dump(fixture.Chain(200, 5), 24h),
               "cannot remove files");
  REQUIRE(Notices(*fixture.store) == EndingWith("Permission denied\n"));
  fixture.faults->Heal();
  REQUIRE_EVENTUALLY(fixture.Stored() <= 100);
}

TEST_CASE("a collector that may not remove files hands the lease to a process that may") {
  CappedFixture fixture(100);
  fixture.options.lease_timeout = 200ms;
  fixture.Plant(0, 150);
  fixture.faults->Inject("unlink", {.error = EACCES});
  fixture.Reopen();
  fixture.AwaitCollector();
  const auto also_blocked = fixture.Open(fixture.faults), healthy = fixture.Open();
  REQUIRE_EVENTUALLY(fixture.Stored() <= 100);
  fixture.Save(*healthy, fixture.Chain(200, 20));
}

TEST_CASE("a blocked store accepts the dump of a block that it has") {
  CappedFixture fixture(100);
  fixture.Plant(0, 150);
  fixture.faults->Inject("unlink", {.error = EACCES});
  fixture.Reopen();
  REQUIRE_EVENTUALLY(fixture.Lease().obstacle == capacity::Report::kCannotEvict);
  REQUIRE(Await(fixture.store->Dump(fixture.Chain(149, 2), 60s)) == Outcomes{kOk, kFailed});
}

TEST_CASE("no save is lost to old files that cannot be removed") {
  struct KeepsOldFiles : FaultyFileSystem {
    int Unlink(const std::string& path) override {
      const auto name = std::filesystem::path(path).filename();
      const bool is_old = std::ranges::count(old_files, name, &std::filesystem::path::filename) > 0;
      return is_old ? -EACCES : FaultyFileSystem::Unlink(path);
    }
    std::vector<std::filesystem::path> old_files;
  };
  CappedFixture fixture(100);
  const auto files = std::make_shared<KeepsOldFiles>();
  fixture.Plant(0, 60, 2h);
  files->old_files = StoredFilesUnder(fixture.root);
  fixture.Plant(60, 50);
  const auto store = fixture.Open(files);
  fixture.Save(*store, fixture.Chain(200, 60));
  REQUIRE(fixture.Stored(0, 60) == 60);
  REQUIRE(fixture.Stored() <= 105);
}

TEST_CASE("a save that slow storage loses says so") {
  StoreFixture fixture;
  fixture.faults->Inject("write", {.hang = true});
  RequireCause(*fixture.store, fixture.Dump({0}, 50ms), "storage is too slow");
}

TEST_CASE("a save that a full queue drops says so") {
  StoreFixture fixture([](PosixOptions& options) { options.max_queued_blocks = 4; });
  fixture.faults->Inject("write", {.hang = true});
  const auto save = fixture.Dump(Range(64));
  REQUIRE_EVENTUALLY(save->Error() != "");
  fixture.faults->Heal();
  RequireCause(*fixture.store, save, "queue is full");
}

TEST_CASE("a save that its caller cancels is no fault of storage") {
  StoreFixture fixture;
  fixture.faults->Inject("write", {.hang = true});
  const auto save = fixture.Dump({0});
  save->Cancel();
  REQUIRE(save->Error() == "");
  REQUIRE(fixture.State() == Health::State::kOk);
}

}  // namespace ucm::testing
