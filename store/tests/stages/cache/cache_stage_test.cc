// What only the Cache stage does. stage_test.cc has what it shares with the others.
#include <cerrno>

#include "stages/buffer_pool.h"
#include "store_fixture.h"

namespace ucm::testing {
namespace {

constexpr size_t kEntry = 20480;  // one of the rig's blocks, in whole pages

struct CacheFixture : StoreFixture {
  CacheFixture(size_t blocks, bool posix) {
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
  CacheFixture fixture(8, true);
  Await(fixture.Dump({0}));
  CHECK(Await(fixture.Load({0})) == Outcomes{kOk} && fixture.faults->Calls("read") == 0);
  fixture.Reopen();
  for (int round = 0; round < 3; ++round) CHECK(Await(fixture.Load({0})) == Outcomes{kOk});
  CHECK(fixture.faults->Calls("read") == 1 && fixture.target.Holds(0, 0));
}

TEST(CacheEvictsTheOldestUseAndATailBeforeItsHead) {
  CacheFixture fixture(6, false);
  Await(fixture.Dump({0, 1, 2}));
  Await(fixture.Dump({3, 4, 5}));
  Await(fixture.Load({0, 1, 2}));
  Await(fixture.Dump({6}));
  Await(fixture.Dump({7}));
  CHECK(fixture.Present(8) == std::vector<size_t>{0, 1, 2, 3, 6, 7});
  fixture.store->Touch(fixture.partition, {HashOf(3)}, {WallTimeNs(), 0});
  Await(fixture.Dump({8}));
  CHECK(fixture.Present(9) == std::vector<size_t>{0, 1, 3, 6, 7, 8});
}

TEST(CacheMovesMoreThanItHolds) {
  CacheFixture fixture(2, true);
  CHECK(Await(fixture.Dump(Range(40))) == Outcomes(40, kOk));
  CHECK(Await(fixture.Load(Range(40))) == Outcomes(40, kOk));
  for (size_t block : Range(40)) CHECK(fixture.target.Holds(block, block));
}

TEST(CacheMovesABlockThroughTheGapsThatSmallOnesLeave) {
  CacheFixture fixture(4, true);
  const Slots small(Slots::Sizes{{4096}});
  const Partition other{{8}, 0, 0};
  // Every other one is used last, so that no two gaps are neighbours.
  const auto fill_with_small_blocks = [&] {
    for (size_t i : Range(20)) {
      Transfer transfer = fixture.TransferOf(small, {20 + i});
      transfer.partition = other;
      transfer.use.time_ns = 1000 * static_cast<int64_t>(1 + i + 100 * (i % 2));
      Await(fixture.store->Dump(transfer, 60s));
    }
    fixture.store->TakeMemoryTierChanges();
  };
  fill_with_small_blocks();
  CHECK(Await(fixture.Dump({0})) == Outcomes{kOk});
  CHECK(fixture.store->TakeMemoryTierChanges().size() == 5 + 1);

  fixture.Reopen();
  fill_with_small_blocks();
  Transfer middle = fixture.TransferOf(fixture.target, {0});
  middle.parts = {1, 2};
  CHECK(Await(fixture.store->Load(middle, 60s)) == Outcomes{kOk} &&
        fixture.target.Holds(0, 0, {1, 2}));
  CHECK(fixture.store->TakeMemoryTierChanges().size() == 5 + 1);
  CHECK(Await(fixture.Load({0})) == Outcomes{kOk} && fixture.target.Holds(0, 0));
}

TEST(APoolOfTwoSizesNeverCrumblesIntoSinglePages) {
  constexpr size_t kPage = 4096, kSizes[] = {129 * kPage, 203 * kPage}, kBudget = 10'000 * kPage;
  BufferPool pool(kBudget);
  for (size_t size : kSizes) pool.Prepare(size, HostDevice());
  std::minstd_rand random;
  std::vector<BufferPool::ScatteredBuffer> held;
  for (int round = 0; round < 20'000; ++round) {
    const size_t size = kSizes[random() % 2];
    BufferPool::ScatteredBuffer buffer;
    while (!(buffer = pool.TryAcquireScattered(size, 0s)))
      held.erase(held.begin() + random() % held.size());
    CHECK(buffer->segments.size() <= 2 + 16 * size / kSizes[0]);
    held.push_back(buffer);
  }
  size_t bytes = 0;
  for (const auto& buffer : held) bytes += buffer->size;
  CHECK(bytes > kBudget / 10 * 9);
  held.clear();
  CHECK(pool.TryAcquireScattered(kBudget, 0s)->segments.size() == 1);
}

TEST(CachePrefetchReadsAheadAndTouchesNoSlot) {
  CacheFixture fixture(8, true);
  Await(fixture.Dump({0, 1}));
  fixture.Reopen();
  Transfer transfer = fixture.TransferOf(fixture.target, {0, 1, 2});
  transfer.slots.clear();
  CHECK(Await(fixture.store->Prefetch(transfer, 60s)) == Outcomes{kOk, kOk, kMissing});
  CHECK(fixture.target.Untouched(0));
  fixture.faults->Inject("read", {.error = EIO});
  CHECK(Await(fixture.Load({0, 1})) == Outcomes{kOk, kOk});
  CHECK(Throws<std::logic_error>([&] { StoreFixture().store->Prefetch(transfer, 1s); }));
}

TEST(CacheReportsWhatEntersAndLeaves) {
  CacheFixture fixture(1, false);
  Await(fixture.Dump({0}));
  CHECK(fixture.store->TakeMemoryTierChanges().size() == 1);
  Await(fixture.Dump({1}));
  fixture.store->ClearMemoryTier();
  std::vector<std::pair<Hash, bool>> changes;
  for (const auto& change : fixture.store->TakeMemoryTierChanges())
    changes.emplace_back(change.address.hash, change.entered);
  CHECK(changes == decltype(changes){{HashOf(0), false}, {HashOf(1), true}, {HashOf(1), false}});
  CHECK(fixture.Present(2).empty());
}

TEST(CacheDoesNotServeABlockToAnotherShape) {
  CacheFixture fixture(4, false);
  Await(fixture.Dump({0}));
  Slots other({{4096}, {5078}, {9300}});
  CHECK(Await(fixture.store->Load(fixture.TransferOf(other, {0}), 60s)) == Outcomes{kMissing});
}

TEST(CacheServesAndFillsWhileTheMountIsStuck) {
  CacheFixture fixture(8, true);
  Await(fixture.Dump({0}));
  fixture.faults->Inject("*", {.hang = true});
  CHECK(Await(fixture.Load({0, 1}, 24h)) == Outcomes{kOk, kDropped});
  CHECK(Await(fixture.Dump({2})) == Outcomes{kDropped});
  CHECK(Await(fixture.Lookup({0, 2})) == Outcomes{kOk, kOk});
  CHECK(Await(fixture.Load({2})) == Outcomes{kOk} && fixture.target.Holds(2, 2));
}

TEST(CacheWritesABlockOnItsNextUseIfItsWriteWasLost) {
  CacheFixture fixture(8, true);
  fixture.faults->Inject("write", {.error = ENOSPC});
  CHECK(Await(fixture.Dump({0, 1})) == Outcomes{kFailed, kFailed});
  fixture.faults->Heal();
  Await(fixture.Load({0}));
  fixture.store->Touch(fixture.partition, {HashOf(1)}, {WallTimeNs(), 1});
  CHECK(Eventually([&] { return fixture.faults->Calls("renamed") == 2; }));
  fixture.Reopen();
  CHECK(Await(fixture.Load({0, 1})) == Outcomes{kOk, kOk} && fixture.target.Holds(1, 1));
}

TEST(CacheKeepsHalfOfItselfForLoadsWhileWritesHang) {
  CacheFixture fixture(4, true);
  Await(fixture.Dump({62, 63}));
  fixture.Reopen();
  fixture.faults->Inject("write", {.hang = true});
  const auto task = fixture.Dump(Range(20));
  CHECK(Eventually([&] { return fixture.Present(20).size() == 2; }));
  CHECK(Await(fixture.Load({62, 63})) == Outcomes{kOk, kOk} && !task->Released());
}

}  // namespace ucm::testing
