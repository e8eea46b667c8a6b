// What every pipeline must do, on every kind of device, when nothing goes wrong.
#include "stages/pipelines.h"

namespace ucm::testing {

TEST_CASE("an empty batch is done") {
  ForEachPipeline(Pipelines::kAll, [](StoreFixture& fixture) {
    REQUIRE(fixture.Lookup({})->Done());
    REQUIRE(fixture.Load({})->Done());
    REQUIRE(fixture.Dump({})->Done());
  });
}

TEST_CASE("each block has its own outcome") {
  ForEachPipeline(Pipelines::kAll, [](StoreFixture& fixture) {
    Await(fixture.Dump({0, 2}));
    REQUIRE(Await(fixture.Lookup({0, 1, 2})) == Outcomes{kOk, kMissing, kOk});
    REQUIRE(Await(fixture.Load({0, 1, 2})) == Outcomes{kOk, kMissing, kOk});
    REQUIRE(fixture.target.Untouched(1));
  });
}

TEST_CASE("a long prefix lookup finds the whole run") {
  ForEachPipeline(Pipelines::kAll, [](StoreFixture& fixture) {
    Await(fixture.Dump({0}));
    std::vector<size_t> blocks(1000, 0);
    blocks[700] = 1;
    const Outcomes outcomes = Await(fixture.Lookup(blocks, true));
    REQUIRE(std::ranges::count(outcomes.begin(), outcomes.begin() + 700, kOk) == 700);
    REQUIRE(outcomes[700] == kMissing);
  });
}

TEST_CASE("a block is present only with every shard") {
  ForEachPipeline(Pipelines::kAll, [](StoreFixture& fixture) {
    Query query{{fixture.partition}, {HashOf(0), HashOf(1)}, false};
    Await(fixture.Dump({0, 1}));
    ++fixture.partition.shard;
    query.partitions.push_back(fixture.partition);
    Await(fixture.Dump({1}));
    REQUIRE(Await(fixture.store->Lookup(query, 60s)) == Outcomes{kMissing, kOk});
  });
}

TEST_CASE("a load fills only the named parts") {
  ForEachPipeline(Pipelines::kAll, [](StoreFixture& fixture) {
    Await(fixture.Dump({5}));
    for (size_t first = 0; first < 3; ++first) {
      for (size_t end = first + 1; end <= 3; ++end) {
        Slots slots;
        Transfer transfer = fixture.TransferOf(slots, {5});
        transfer.parts = {first, end};
        REQUIRE(Await(fixture.store->Load(transfer, 60s)) == Outcomes{kOk});
        REQUIRE(slots.Holds(5, 5, {first, end}));
      }
    }
  });
}

TEST_CASE("a stored block is not written again") {
  ForEachPipeline(Pipelines::kWithFiles, [](StoreFixture& fixture) {
    Await(fixture.Dump({0}));
    REQUIRE(Await(fixture.Dump({0})) == Outcomes{kOk});
    REQUIRE(fixture.faults->Calls("rename") == 1);
  });
}

TEST_CASE("fifty loads of one block read it once") {
  ForEachPipeline(Pipelines::kWithFiles, [](StoreFixture& fixture) {
    Await(fixture.Dump({0}));
    fixture.Reopen();
    fixture.faults->Inject("read", {.hang = true});
    std::vector<std::shared_ptr<Task>> tasks;
    for (size_t slot : Range(50)) {
      Transfer transfer = fixture.TransferOf(fixture.target, {0});
      transfer.slots = {slot};
      tasks.push_back(fixture.store->Load(transfer, 60s));
    }
    tasks[0]->Cancel();  // The other loads must not depend on the first.
    fixture.faults->Heal();
    for (size_t slot = 1; slot < 50; ++slot) {
      REQUIRE(Await(tasks[slot]) == Outcomes{kOk});
      REQUIRE(fixture.target.Holds(slot, 0));
    }
    REQUIRE(fixture.target.Untouched(0));
    REQUIRE(fixture.faults->Calls("read") == 1);
  });
}

TEST_CASE("malformed requests are rejected") {
  ForEachPipeline(Pipelines::kAll, [](StoreFixture& fixture) {
    REQUIRE_THROWS_AS(fixture.Load({Slots::kCount}), std::invalid_argument);
    Transfer transfer = fixture.TransferOf(fixture.target, {0});
    transfer.parts = {2, 4};
    REQUIRE_THROWS_AS(fixture.store->Load(transfer, 1s), std::invalid_argument);
    transfer.slots.clear();
    REQUIRE_THROWS_AS(fixture.store->Dump(transfer, 1s), std::invalid_argument);
    fixture.store->Close(0s);
    REQUIRE_THROWS_AS(fixture.Lookup({0}), std::logic_error);
  });
}

TEST_CASE("closing drains pending dumps") {
  ForEachPipeline(Pipelines::kWithFiles, [](StoreFixture& fixture) {
    fixture.faults->Inject("write", {.delay = 5ms});
    fixture.Dump(Range(20));
    fixture.store->Close(60s);
    REQUIRE(fixture.Files().size() == 20);
  });
}

TEST_CASE("concurrent loads and dumps agree with a simple model") {
  ForEachPipeline(Pipelines::kAll, [](StoreFixture& fixture) {
    std::array<std::atomic<bool>, 48> stored{};
    std::atomic<int> wrong = 0, hits = 0;
    {
      std::vector<std::jthread> callers;
      for (unsigned seed = 0; seed < 4; ++seed) {
        callers.emplace_back([&, seed] {
          std::mt19937 random(seed);
          Slots slots;
          for (int round = 0; round < 150; ++round) {
            const size_t block = random() % stored.size();
            const bool dump = random() % 4 == 0, was_stored = stored[block];
            slots.Fill(block, dump ? block : block + 1);
            const Transfer transfer = fixture.TransferOf(slots, {block});
            const auto timeout = random() % 3 ? 60s : std::chrono::microseconds(random() % 400);
            const auto task = dump ? fixture.store->Dump(transfer, timeout)
                                   : fixture.store->Load(transfer, timeout);
            const Outcome outcome = Await(task)[0];
            if (dump && outcome == kOk) stored[block] = true;
            hits += !dump && outcome == kOk;
            wrong += outcome == kOk ? !slots.Holds(block, block)
                                    : outcome != kExpired && (outcome != kMissing || was_stored);
          }
        });
      }
    }
    REQUIRE(wrong == 0);
    REQUIRE(hits > 50);
  });
}

}  // namespace ucm::testing
