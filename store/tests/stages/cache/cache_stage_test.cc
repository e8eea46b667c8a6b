// What only the Cache stage does. stage_test.cc has what it shares with the others.
#include <cerrno>

#include "stages/buffer_pool.h"
#include "store_fixture.h"

namespace ucm::testing {
namespace {

constexpr size_t kEntry = 20480;  // one of the rig's blocks, in whole pages

struct CacheRig : Rig {
  CacheRig(size_t blocks, bool posix) {
    cache_bytes = blocks * kEntry;
    if (!posix) options.roots.clear();
    options.health.probe_interval = 5ms;
    options.health.probe_timeout = 500ms;
    Reopen();
  }

  // The blocks, among the first `count`, that a lookup finds.
  std::vector<size_t> Present(size_t count) {
    std::vector<size_t> present;
    const Outcomes outcomes = Await(Lookup(Range(count)));
    for (size_t block : Range(count)) {
      if (outcomes[block] == kOk) present.push_back(block);
    }
    return present;
  }
};

}  // namespace

TEST(CacheFillsOnDumpAndOnLoad) {
  CacheRig rig(8, true);
  Await(rig.Dump({0}));
  CHECK(Await(rig.Load({0})) == Outcomes{kOk} && rig.faults->Calls("read") == 0);
  rig.Reopen();
  for (int round = 0; round < 3; ++round) CHECK(Await(rig.Load({0})) == Outcomes{kOk});
  CHECK(rig.faults->Calls("read") == 1 && rig.target.Holds(0, 0));
}

TEST(CacheEvictsTheOldestUseAndATailBeforeItsHead) {
  CacheRig rig(6, false);
  Await(rig.Dump({0, 1, 2}));
  Await(rig.Dump({3, 4, 5}));
  Await(rig.Load({0, 1, 2}));
  Await(rig.Dump({6}));
  Await(rig.Dump({7}));
  CHECK(rig.Present(8) == std::vector<size_t>{0, 1, 2, 3, 6, 7});
  rig.store->Touch(rig.partition, {HashOf(3)}, {WallTimeNs(), 0});
  Await(rig.Dump({8}));
  CHECK(rig.Present(9) == std::vector<size_t>{0, 1, 3, 6, 7, 8});
}

TEST(CacheMovesMoreThanItHolds) {
  CacheRig rig(2, true);
  CHECK(Await(rig.Dump(Range(40))) == Outcomes(40, kOk));
  CHECK(Await(rig.Load(Range(40))) == Outcomes(40, kOk));
  for (size_t block : Range(40)) CHECK(rig.target.Holds(block, block));
}

TEST(CacheMovesABlockThroughTheGapsThatSmallOnesLeave) {
  CacheRig rig(4, true);
  const Slots small(Slots::Sizes{{4096}});
  const Partition other{{8}, 0, 0};
  // Every other one is used last, so that no two gaps are neighbours.
  const auto fill_with_small_blocks = [&] {
    for (size_t i : Range(20)) {
      Transfer transfer = rig.Between(small, {20 + i});
      transfer.partition = other;
      transfer.use.time_ns = 1000 * static_cast<int64_t>(1 + i + 100 * (i % 2));
      Await(rig.store->Dump(transfer, 60s));
    }
    rig.store->TakeMemoryTierChanges();
  };
  fill_with_small_blocks();
  CHECK(Await(rig.Dump({0})) == Outcomes{kOk});
  CHECK(rig.store->TakeMemoryTierChanges().size() == 5 + 1);

  rig.Reopen();
  fill_with_small_blocks();
  Transfer middle = rig.Between(rig.target, {0});
  middle.parts = {1, 2};
  CHECK(Await(rig.store->Load(middle, 60s)) == Outcomes{kOk} && rig.target.Holds(0, 0, {1, 2}));
  CHECK(rig.store->TakeMemoryTierChanges().size() == 5 + 1);
  CHECK(Await(rig.Load({0})) == Outcomes{kOk} && rig.target.Holds(0, 0));
}

TEST(APoolOfTwoSizesNeverCrumblesIntoSinglePages) {
  constexpr size_t kPage = 4096, kSizes[] = {129 * kPage, 203 * kPage}, kBudget = 10'000 * kPage;
  BufferPool pool(kBudget);
  for (size_t size : kSizes) pool.Prepare(size, HostDevice());
  std::minstd_rand random;
  std::vector<BufferPool::Scattered> held;
  for (int round = 0; round < 20'000; ++round) {
    const size_t size = kSizes[random() % 2];
    BufferPool::Scattered buffer;
    while (!(buffer = pool.TryGather(size, 0s))) held.erase(held.begin() + random() % held.size());
    CHECK(buffer->each.size() <= 2 + 16 * size / kSizes[0]);
    held.push_back(buffer);
  }
  size_t bytes = 0;
  for (const auto& buffer : held) bytes += buffer->size;
  CHECK(bytes > kBudget / 10 * 9);
  held.clear();
  CHECK(pool.TryGather(kBudget, 0s)->each.size() == 1);
}

TEST(CachePrefetchReadsAheadAndTouchesNoSlot) {
  CacheRig rig(8, true);
  Await(rig.Dump({0, 1}));
  rig.Reopen();
  Transfer transfer = rig.Between(rig.target, {0, 1, 2});
  transfer.slots.clear();
  CHECK(Await(rig.store->Prefetch(transfer, 60s)) == Outcomes{kOk, kOk, kMissing});
  CHECK(rig.target.Untouched(0));
  rig.faults->Inject("read", {.error = EIO});
  CHECK(Await(rig.Load({0, 1})) == Outcomes{kOk, kOk});
  CHECK(Throws<std::logic_error>([&] { Rig().store->Prefetch(transfer, 1s); }));
}

TEST(CacheReportsWhatEntersAndLeaves) {
  CacheRig rig(1, false);
  Await(rig.Dump({0}));
  CHECK(rig.store->TakeMemoryTierChanges().size() == 1);
  Await(rig.Dump({1}));
  rig.store->ClearMemoryTier();
  std::vector<std::pair<Hash, bool>> changes;
  for (const auto& change : rig.store->TakeMemoryTierChanges())
    changes.emplace_back(change.address.hash, change.entered);
  CHECK(changes == decltype(changes){{HashOf(0), false}, {HashOf(1), true}, {HashOf(1), false}});
  CHECK(rig.Present(2).empty());
}

TEST(CacheDoesNotServeABlockToAnotherShape) {
  CacheRig rig(4, false);
  Await(rig.Dump({0}));
  Slots other({{4096}, {5078}, {9300}});
  CHECK(Await(rig.store->Load(rig.Between(other, {0}), 60s)) == Outcomes{kMissing});
}

TEST(CacheServesAndFillsWhileTheMountIsStuck) {
  CacheRig rig(8, true);
  Await(rig.Dump({0}));
  rig.faults->Inject("*", {.hang = true});
  CHECK(Await(rig.Load({0, 1}, 24h)) == Outcomes{kOk, kDropped});
  CHECK(Await(rig.Dump({2})) == Outcomes{kDropped});
  CHECK(Await(rig.Lookup({0, 2})) == Outcomes{kOk, kOk});
  CHECK(Await(rig.Load({2})) == Outcomes{kOk} && rig.target.Holds(2, 2));
}

TEST(CacheWritesABlockOnItsNextUseIfItsWriteWasLost) {
  CacheRig rig(8, true);
  rig.faults->Inject("write", {.error = ENOSPC});
  CHECK(Await(rig.Dump({0, 1})) == Outcomes{kFailed, kFailed});
  rig.faults->Heal();
  Await(rig.Load({0}));
  rig.store->Touch(rig.partition, {HashOf(1)}, {WallTimeNs(), 1});
  CHECK(Eventually([&] { return rig.faults->Calls("renamed") == 2; }));
  rig.Reopen();
  CHECK(Await(rig.Load({0, 1})) == Outcomes{kOk, kOk} && rig.target.Holds(1, 1));
}

TEST(CacheKeepsHalfOfItselfForLoadsWhileWritesHang) {
  CacheRig rig(4, true);
  Await(rig.Dump({62, 63}));
  rig.Reopen();
  rig.faults->Inject("write", {.hang = true});
  const auto task = rig.Dump(Range(20));
  CHECK(Eventually([&] { return rig.Present(20).size() == 2; }));
  CHECK(Await(rig.Load({62, 63})) == Outcomes{kOk, kOk} && !task->Released());
}

}  // namespace ucm::testing
