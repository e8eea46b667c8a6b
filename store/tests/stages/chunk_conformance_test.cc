// What every pipeline must do with chunks, on every kind of device, when nothing goes wrong.
#include "stages/chunk_transfers.h"
#include "stages/pipelines.h"

namespace ucm::testing {
namespace {

// Makes later loads come from the stage behind the memory tier, if there is one.
void ForgetCachedChunks(StoreFixture& fixture) {
  if (fixture.cache_bytes && fixture.store->counters().size() > 1) fixture.store->ClearMemoryTier();
}

}  // namespace

TEST_CASE("each block has the outcome of its chunk, and counts as one") {
  ForEachPipeline(Pipelines::kAll, [](StoreFixture& fixture) {
    REQUIRE(Await(DumpChunks(fixture, {kWhole, {32, 3}})) == Outcomes(19, kOk));
    ForgetCachedChunks(fixture);
    Outcomes expected(21, kOk);
    expected[16] = expected[17] = kMissing;
    REQUIRE(LoadChunks(fixture, {kWhole, {16, 2}, {32, 3}}) == expected);
    size_t loaded_blocks = 0, loaded_bytes = 0;
    for (const auto& [stage, counters] : fixture.store->counters()) {
      REQUIRE(counters->dumped_blocks == 19);
      loaded_blocks += counters->loaded_blocks;
      loaded_bytes += counters->loaded_bytes;
    }
    REQUIRE(loaded_blocks == 19);
    REQUIRE(loaded_bytes == 19 * fixture.source.memory->block_size());
  });
}

TEST_CASE("a load takes any run of a chunk's blocks and parts") {
  ForEachPipeline(Pipelines::kAll, [](StoreFixture& fixture) {
    Await(DumpChunks(fixture, {{16, 16}}));
    for (const Extent extent : Extents{{16, 1}, {20, 12}, {21, 3}, {16, 16}}) {
      for (const PartRange parts : {PartRange{0, 1}, {1, 2}, {1, 3}}) {
        REQUIRE(LoadChunks(fixture, {extent}, parts) == Outcomes(extent.blocks, kOk));
      }
      ForgetCachedChunks(fixture);
    }
  });
}

TEST_CASE("a fuller chunk replaces a shorter one, and a shorter one replaces nothing") {
  ForEachPipeline(Pipelines::kAll, [](StoreFixture& fixture) {
    Await(DumpChunks(fixture, {{10, 6}}));
    REQUIRE(LoadChunks(fixture, {{9, 7}}) == Outcomes(7, kMissing));
    REQUIRE(LoadChunks(fixture, {{11, 5}}) == Outcomes(5, kOk));
    REQUIRE(Await(DumpChunks(fixture, {{9, 7}})) == Outcomes(7, kOk));
    REQUIRE(Await(DumpChunks(fixture, {{14, 2}})) == Outcomes(2, kOk));
    REQUIRE(LoadChunks(fixture, {{9, 7}}) == Outcomes(7, kOk));
    ForgetCachedChunks(fixture);
    REQUIRE(LoadChunks(fixture, {{9, 7}}) == Outcomes(7, kOk));
    if (fixture.options.roots.empty()) return;
    REQUIRE(fixture.faults->Calls("rename") == 2);
    fixture.Reopen();
    REQUIRE(LoadChunks(fixture, {{9, 7}}) == Outcomes(7, kOk));
  });
}

TEST_CASE("a stored chunk is not written again") {
  ForEachPipeline(Pipelines::kWithFiles, [](StoreFixture& fixture) {
    Await(DumpChunks(fixture, {kWhole}));
    const size_t writes = fixture.faults->Calls("write");
    REQUIRE(Await(DumpChunks(fixture, {kWhole})) == Outcomes(16, kOk));
    REQUIRE(fixture.faults->Calls("write") == writes);
  });
}

TEST_CASE("the two formats do not see each other's blocks") {
  ForEachPipeline(Pipelines::kAll, [](StoreFixture& fixture) {
    Await(fixture.Dump({0}));
    Await(DumpChunks(fixture, {{16, 1}}));
    REQUIRE(LoadChunks(fixture, {{0, 1}}) == Outcomes{kMissing});
    REQUIRE(Await(fixture.Load({1})) == Outcomes{kMissing});
  });
}

TEST_CASE("loads of one chunk that wait together read it once") {
  ForEachPipeline(Pipelines::kWithFiles, [](StoreFixture& fixture) {
    Await(DumpChunks(fixture, {kWhole}));
    fixture.Reopen();
    const size_t opens = fixture.faults->Calls("open");
    fixture.faults->Inject("read", {.hang = true});
    std::vector<std::shared_ptr<Task>> tasks;
    for (size_t load : Range(4)) {
      Transfer transfer = ChunksOf(fixture, fixture.target, {kWhole});
      for (size_t& slot : transfer.slots) slot += 16 * load;
      tasks.push_back(fixture.store->Load(transfer, 60s));
    }
    tasks[0]->Cancel();  // The other loads must not depend on the first.
    fixture.faults->Heal();
    for (size_t load = 1; load < 4; ++load) REQUIRE(Await(tasks[load]) == Outcomes(16, kOk));
    for (size_t slot : Range(64)) {
      REQUIRE((slot < 16 ? fixture.target.Untouched(slot) : fixture.target.Holds(slot, slot % 16)));
    }
    REQUIRE(fixture.faults->Calls("open") == opens + 1);
  });
}

TEST_CASE("chunks pass through buffers and a tier that are smaller than one of them") {
  ForEachPipeline(Pipelines::kWithFiles, [](StoreFixture& fixture) {
    fixture.options.buffer_bytes = 8192;
    fixture.cache_bytes = std::min<size_t>(fixture.cache_bytes, 8192);
    fixture.Reopen();
    const Extents chain{kWhole, {16, 16}, {32, 16}, {48, 5}};
    REQUIRE(Await(DumpChunks(fixture, chain)) == Outcomes(53, kOk));
    REQUIRE(LoadChunks(fixture, chain) == Outcomes(53, kOk));
  });
}

TEST_CASE("concurrent loads and dumps of chunks agree with a simple model") {
  ForEachPipeline(Pipelines::kAll, [](StoreFixture& fixture) {
    // Every chunk has the blocks 0 to 15, and each has one writer, which stores ever more of them.
    constexpr size_t kCallers = 3, kChunks = 6;
    std::array<std::atomic<size_t>, kChunks> stored{};
    std::atomic<int> wrong = 0, hits = 0;
    const auto call = [&](size_t caller) {
      std::mt19937 random(static_cast<unsigned>(caller));
      Slots slots;
      for (int round = 0; round < 40; ++round) {
        const size_t chunk = random() % kChunks, first = random() % 16;
        const bool dump = chunk % kCallers == caller && random() % 3 > 0;
        const Extent extent{first, dump ? 16 - first : 1 + random() % (16 - first)};
        const size_t before = stored[chunk];
        Transfer transfer = ChunksOf(fixture, slots, {extent});
        transfer.hashes = {HashOf(chunk)};
        for (size_t slot : transfer.slots) slots.Fill(slot, 16 * chunk + slot + !dump);
        const auto timeout = dump || random() % 3 ? 60s : std::chrono::microseconds(random() % 900);
        const auto task =
            dump ? fixture.store->Dump(transfer, timeout) : fixture.store->Load(transfer, timeout);
        task->Wait();
        const Outcomes outcomes = task->Outcomes();
        wrong += outcomes != Outcomes(extent.blocks, dump ? kOk : outcomes[0]);
        if (dump) stored[chunk] = std::max(before, extent.blocks);
        hits += !dump && outcomes[0] == kOk;
        if (outcomes[0] == kOk) {
          for (size_t slot : transfer.slots) wrong += !slots.Holds(slot, 16 * chunk + slot);
        } else if (outcomes[0] != kExpired) {
          // Mooncake has no value between the removal of a shorter chunk and the put of a fuller.
          wrong += outcomes[0] != kMissing || (first >= 16 - before && !fixture.mooncake);
        }
      }
    };
    {
      std::vector<std::jthread> callers;
      for (size_t caller : Range(kCallers)) callers.emplace_back(call, caller);
    }
    REQUIRE(wrong == 0);
    REQUIRE(hits > 10);
  });
}

}  // namespace ucm::testing
