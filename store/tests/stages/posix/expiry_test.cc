// Blocks that go unused for longer than the greatest age.
#include <fstream>

#include "format/names.h"
#include "store_fixture.h"

namespace ucm::testing {
namespace {

namespace fs = std::filesystem;

fs::path PathOf(const Rig& rig, size_t block) {
  return names::BlockPath(rig.root, {HashOf(block), rig.partition});
}

void Backdate(const fs::path& path, Clock::duration by) {
  fs::last_write_time(path, fs::file_time_type::clock::now() - by);
}

}  // namespace

TEST(AnExpiredFileIsAMissThatOnlyASaveBringsBack) {
  Rig rig([](PosixOptions& o) { o.max_age = 1h; });
  Await(rig.Dump({0, 1}));
  Backdate(PathOf(rig, 0), 59min);
  Backdate(PathOf(rig, 1), 61min);
  rig.Reopen();
  CHECK(Await(rig.Load({1, 0})) == Outcomes{kMissing, kOk});
  CHECK(Eventually([&] {
    return fs::last_write_time(PathOf(rig, 0)) > fs::file_time_type::clock::now() - 5min;
  }));
  CHECK(Await(rig.Lookup({0, 1})) == Outcomes{kOk, kMissing});
  Await(rig.Dump({1}));
  CHECK(Await(rig.Load({1})) == Outcomes{kOk} && rig.faults->Calls("rename") == 3);
}

TEST(ExpiredFilesAreSweptFromAnIdleStoreAndNoOthers) {
  Rig rig;
  Await(rig.Dump({0, 1}));
  const fs::path stranger = PathOf(rig, 0).string() + ".bak";
  std::ofstream(stranger) << "mine";
  Backdate(stranger, 1h);
  Backdate(PathOf(rig, 0), 1h);
  Backdate(PathOf(rig, 1), -1h);
  rig.options.max_age = 1s;
  rig.Reopen();
  CHECK(Eventually([&] { return !fs::exists(PathOf(rig, 0)); }));
  rig.store.reset();
  CHECK(fs::exists(stranger) && fs::exists(PathOf(rig, 1)));
}

TEST(ABlockInMemoryExpiresUnlessItIsUsedAndTheSchedulerIsTold) {
  Rig rig;
  rig.store = std::make_unique<Store>(NewCacheStage({1 << 20, 2, 2, 64, 1s}, nullptr));
  Await(rig.Dump({0, 1}));
  rig.store->TakeMemoryTierChanges();
  std::vector<MemoryTier::Change> changes;
  CHECK(Eventually([&] {
    rig.store->Touch(rig.partition, {HashOf(0)}, {WallTimeNs(), 0});
    return !(changes = rig.store->TakeMemoryTierChanges()).empty();
  }));
  CHECK(changes.size() == 1 && changes[0].address.hash == HashOf(1) && !changes[0].entered);
  CHECK(Await(rig.Load({0, 1})) == Outcomes{kOk, kMissing});
}

}  // namespace ucm::testing
