// The expiry of blocks that have been unused for longer than `max_age`.
#include <fstream>

#include "format/names.h"
#include "store_fixture.h"

namespace ucm::testing {
namespace {

namespace fs = std::filesystem;

fs::path PathOf(const StoreFixture& fixture, size_t block) {
  return names::BlockPath(fixture.root, {HashOf(block), fixture.partition});
}

void Backdate(const fs::path& path, Clock::duration by) {
  fs::last_write_time(path, fs::file_time_type::clock::now() - by);
}

}  // namespace

TEST_CASE("an expired file is a miss that only a save brings back") {
  StoreFixture fixture([](PosixOptions& o) { o.max_age = 1h; });
  Await(fixture.Dump({0, 1}));
  Backdate(PathOf(fixture, 0), 59min);
  Backdate(PathOf(fixture, 1), 61min);
  fixture.Reopen();
  REQUIRE(Await(fixture.Load({1, 0})) == Outcomes{kMissing, kOk});
  REQUIRE_EVENTUALLY(fs::last_write_time(PathOf(fixture, 0)) >
                     fs::file_time_type::clock::now() - 5min);
  REQUIRE(Await(fixture.Lookup({0, 1})) == Outcomes{kOk, kMissing});
  Await(fixture.Dump({1}));
  REQUIRE(Await(fixture.Load({1})) == Outcomes{kOk});
  REQUIRE(fixture.store->counters().at("posix")->dumped_blocks == 1);
}

TEST_CASE("expired files are swept from an idle store and no others") {
  StoreFixture fixture;
  Await(fixture.Dump({0, 1}));
  const fs::path foreign_file = PathOf(fixture, 0).string() + ".bak";
  std::ofstream(foreign_file) << "mine";
  Backdate(foreign_file, 1h);
  Backdate(PathOf(fixture, 0), 1h);
  Backdate(PathOf(fixture, 1), -1h);
  fixture.options.max_age = 1s;
  fixture.Reopen();
  REQUIRE_EVENTUALLY(!fs::exists(PathOf(fixture, 0)));
  fixture.store.reset();
  REQUIRE(fs::exists(foreign_file));
  REQUIRE(fs::exists(PathOf(fixture, 1)));
}

TEST_CASE("a block in memory expires unless it is used and the scheduler is told") {
  StoreFixture fixture;
  fixture.store = std::make_unique<Store>(NewCacheStage({1 << 20, 2, 2, 64, 1s}, nullptr));
  Await(fixture.Dump({0, 1}));
  fixture.store->TakeMemoryTierChanges();
  std::vector<MemoryTier::Change> changes;
  REQUIRE(Eventually([&] {
    fixture.store->Touch({fixture.partition, {HashOf(0)}, {WallTimeNs(), 0}});
    return !(changes = fixture.store->TakeMemoryTierChanges()).empty();
  }));
  REQUIRE(changes.size() == 1);
  REQUIRE(changes[0].address.hash == HashOf(1));
  REQUIRE_FALSE(changes[0].entered);
  REQUIRE(Await(fixture.Load({0, 1})) == Outcomes{kOk, kMissing});
}

}  // namespace ucm::testing
