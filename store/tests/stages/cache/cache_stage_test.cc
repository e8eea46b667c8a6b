// What only the Cache stage does. conformance_test.cc tests what all stages share.
#include <cerrno>

#include "format/alignment.h"
#include "stages/chunk_transfers.h"

namespace ucm::testing {
namespace {

constexpr size_t kEntry = 20480;  // The size of one test block, in whole pages.

struct CacheFixture : StoreFixture {
  CacheFixture(size_t blocks, bool posix) {
    cache_bytes = blocks * kEntry;
    if (!posix) options.roots.clear();
    options.health.probe_interval = 5ms;
    options.health.probe_timeout = 500ms;
    Reopen();
  }

  // Returns those of the first `count` blocks that a lookup finds.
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

TEST_CASE("Cache fills on dump and on load") {
  CacheFixture fixture(8, true);
  Await(fixture.Dump({0}));
  REQUIRE(Await(fixture.Load({0})) == Outcomes{kOk});
  REQUIRE(fixture.faults->Calls("read") == 0);
  fixture.Reopen();
  for (int round = 0; round < 3; ++round) REQUIRE(Await(fixture.Load({0})) == Outcomes{kOk});
  REQUIRE(fixture.faults->Calls("read") == 1);
  REQUIRE(fixture.target.Holds(0, 0));
}

TEST_CASE("Cache evicts the oldest use first and within it the deepest block") {
  CacheFixture fixture(6, false);
  Await(fixture.Dump({0, 1, 2}));
  Await(fixture.Dump({3, 4, 5}));
  Await(fixture.Load({0, 1, 2}));
  Await(fixture.Dump({6}));
  Await(fixture.Dump({7}));
  REQUIRE(fixture.Present(8) == std::vector<size_t>{0, 1, 2, 3, 6, 7});
  fixture.store->Touch({fixture.partition, {HashOf(3)}, {WallTimeNs(), 0}});
  Await(fixture.Dump({8}));
  REQUIRE(fixture.Present(9) == std::vector<size_t>{0, 1, 3, 6, 7, 8});
}

TEST_CASE("Cache moves more than it holds") {
  CacheFixture fixture(2, true);
  REQUIRE(Await(fixture.Dump(Range(40))) == Outcomes(40, kOk));
  REQUIRE(Await(fixture.Load(Range(40))) == Outcomes(40, kOk));
  for (size_t block : Range(40)) {
    CAPTURE(block);
    REQUIRE(fixture.target.Holds(block, block));
  }
}

TEST_CASE("Cache moves a block through the gaps that small ones leave") {
  CacheFixture fixture(4, true);
  const Slots small(Slots::Sizes{{4096}});
  const Partition other{{8}, 0, 0};
  // Every second small block has a later use, so evictions leave gaps that are not adjacent.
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
  REQUIRE(Await(fixture.Dump({0})) == Outcomes{kOk});
  REQUIRE(fixture.store->TakeMemoryTierChanges().size() == 5 + 1);

  fixture.Reopen();
  fill_with_small_blocks();
  Transfer middle = fixture.TransferOf(fixture.target, {0});
  middle.parts = {1, 2};
  REQUIRE(Await(fixture.store->Load(middle, 60s)) == Outcomes{kOk});
  REQUIRE(fixture.target.Holds(0, 0, {1, 2}));
  REQUIRE(fixture.store->TakeMemoryTierChanges().size() == 5 + 1);
  REQUIRE(Await(fixture.Load({0})) == Outcomes{kOk});
  REQUIRE(fixture.target.Holds(0, 0));
}

TEST_CASE("Cache moves a chunk through the gaps that small blocks leave") {
  CacheFixture fixture(32, true);
  const Slots small(Slots::Sizes{{4096}});
  const auto fill_with_small_blocks = [&] {
    for (size_t i : Range(160)) {
      Transfer transfer = fixture.TransferOf(small, {0});
      transfer.hashes = {HashOf(100 + i)};
      transfer.use.time_ns = 1000 * static_cast<int64_t>(1 + i + 1000 * (i % 2));
      Await(fixture.store->Dump(transfer, 60s));
    }
    fixture.store->TakeMemoryTierChanges();
  };
  const size_t pages = 73;  // A whole chunk needs this many, and each gap is one.
  fill_with_small_blocks();
  REQUIRE(Await(DumpChunks(fixture, {kWhole})) == Outcomes(16, kOk));
  REQUIRE(fixture.store->TakeMemoryTierChanges().size() == pages + 1);
  fixture.Reopen();
  fill_with_small_blocks();
  REQUIRE(LoadChunks(fixture, {kWhole}) == Outcomes(16, kOk));
  REQUIRE(LoadChunks(fixture, {{5, 4}}, {1, 3}) == Outcomes(4, kOk));
  REQUIRE(fixture.store->TakeMemoryTierChanges().size() == pages + 1);
}

TEST_CASE("Cache fetches only the blocks that a load asks for, and serves any run of them") {
  CacheFixture fixture(32, true);
  Await(DumpChunks(fixture, {kWhole}));
  fixture.Reopen();
  const auto counters = fixture.store->counters();
  REQUIRE(LoadChunks(fixture, {{12, 4}}) == Outcomes(4, kOk));
  REQUIRE(counters.at("cache")->used_bytes == AlignUp(4 * fixture.source.memory->block_size()));
  REQUIRE(LoadChunks(fixture, {kWhole}) == Outcomes(16, kOk));
  REQUIRE(counters.at("cache")->used_bytes == AlignUp(16 * fixture.source.memory->block_size()));
  REQUIRE(LoadChunks(fixture, {{2, 7}}) == Outcomes(7, kOk));
  REQUIRE(counters.at("posix")->loaded_blocks == 4 + 16);
}

TEST_CASE("Cache writes all of a chunk whose write was lost, whichever blocks are used next") {
  CacheFixture fixture(32, true);
  fixture.faults->Inject("write", {.error = EIO});
  REQUIRE(Await(DumpChunks(fixture, {kWhole})) == Outcomes(16, kFailed));
  fixture.faults->Heal();
  LoadChunks(fixture, {{3, 2}});
  REQUIRE_EVENTUALLY(fixture.faults->Calls("renamed") == 1);
  fixture.Reopen();
  REQUIRE(LoadChunks(fixture, {kWhole}) == Outcomes(16, kOk));
}

TEST_CASE("Cache prefetch reads ahead and touches no slot") {
  CacheFixture fixture(8, true);
  Await(fixture.Dump({0, 1}));
  fixture.Reopen();
  Transfer transfer = fixture.TransferOf(fixture.target, {0, 1, 2});
  transfer.slots.clear();
  REQUIRE(Await(fixture.store->Prefetch(transfer, 60s)) == Outcomes{kOk, kOk, kMissing});
  REQUIRE(fixture.target.Untouched(0));
  fixture.faults->Inject("read", {.error = EIO});
  REQUIRE(Await(fixture.Load({0, 1})) == Outcomes{kOk, kOk});
  REQUIRE_THROWS_AS(StoreFixture().store->Prefetch(transfer, 1s), std::logic_error);
}

TEST_CASE("Cache reports what enters and leaves") {
  CacheFixture fixture(1, false);
  Await(fixture.Dump({0}));
  REQUIRE(fixture.store->TakeMemoryTierChanges().size() == 1);
  Await(fixture.Dump({1}));
  fixture.store->ClearMemoryTier();
  std::vector<std::pair<Hash, bool>> changes;
  for (const auto& change : fixture.store->TakeMemoryTierChanges())
    changes.emplace_back(change.address.hash, change.entered);
  REQUIRE(changes == decltype(changes){{HashOf(0), false}, {HashOf(1), true}, {HashOf(1), false}});
  REQUIRE(fixture.Present(2).size() == 0);
}

TEST_CASE("Cache does not serve a block to another shape") {
  CacheFixture fixture(4, false);
  Await(fixture.Dump({0}));
  Slots other({{4096}, {5078}, {9300}});
  REQUIRE(Await(fixture.store->Load(fixture.TransferOf(other, {0}), 60s)) == Outcomes{kMissing});
}

TEST_CASE("Cache serves and fills while the mount is stuck") {
  CacheFixture fixture(8, true);
  Await(fixture.Dump({0}));
  fixture.faults->Inject("*", {.hang = true});
  REQUIRE(Await(fixture.Load({0, 1}, 24h)) == Outcomes{kOk, kDropped});
  REQUIRE(Await(fixture.Dump({2})) == Outcomes{kDropped});
  REQUIRE(Await(fixture.Lookup({0, 2})) == Outcomes{kOk, kOk});
  REQUIRE(Await(fixture.Load({2})) == Outcomes{kOk});
  REQUIRE(fixture.target.Holds(2, 2));
}

TEST_CASE("Cache writes a block on its next use if its write was lost") {
  CacheFixture fixture(8, true);
  fixture.faults->Inject("write", {.error = ENOSPC});
  REQUIRE(Await(fixture.Dump({0, 1})) == Outcomes{kFailed, kFailed});
  fixture.faults->Heal();
  Await(fixture.Load({0}));
  fixture.store->Touch({fixture.partition, {HashOf(1)}, {WallTimeNs(), 1}});
  REQUIRE_EVENTUALLY(fixture.faults->Calls("renamed") == 2);
  fixture.Reopen();
  REQUIRE(Await(fixture.Load({0, 1})) == Outcomes{kOk, kOk});
  REQUIRE(fixture.target.Holds(1, 1));
}

TEST_CASE("Cache keeps half of itself for loads while writes hang") {
  CacheFixture fixture(4, true);
  Await(fixture.Dump({62, 63}));
  fixture.Reopen();
  fixture.faults->Inject("write", {.hang = true});
  const auto task = fixture.Dump(Range(20));
  REQUIRE_EVENTUALLY(fixture.Present(20).size() == 2);
  REQUIRE(Await(fixture.Load({62, 63})) == Outcomes{kOk, kOk});
  REQUIRE_FALSE(task->Released());
}

}  // namespace ucm::testing
