// Store::LookupPrefix() across stages. The Python tests try it on directories with holes.
#include <thread>

#include "format/names.h"
#include "store_fixture.h"

namespace ucm::testing {
namespace {

// Chunks have four blocks, so the whole ones are named by the blocks 3, 7, 11 and so on.
struct SearchFixture : StoreFixture {
  explicit SearchFixture(const std::string& pipeline) {
    cache_bytes = pipeline.starts_with("Cache") ? 4 << 20 : 0;
    mooncake = pipeline == Containing("Mooncake");
    if (!pipeline.ends_with("Posix")) options.roots.clear();
    Reopen();
  }

  void Save(const std::vector<size_t>& names) {
    for (const uint32_t shard : {0, 1}) {
      partition.shard = shard;
      REQUIRE(Await(Dump(names)) == Outcomes(names.size(), kOk));
    }
  }

  void RemoveFiles(size_t name) {
    for (const auto& file : Files()) {
      if (file.filename().string().starts_with(names::Hex(HashOf(name))))
        std::filesystem::remove(file);
    }
  }

  std::shared_ptr<Task> Search(size_t blocks, bool exact, Clock::duration timeout = 60s) {
    PrefixQuery query{
        {partition, partition}, TransferOf(source, Range(blocks)).hashes, 4, 0, exact};
    query.partitions[0].shard = 0;
    query.partitions[1].shard = 1;
    return store->LookupPrefix(std::move(query), timeout);
  }

  size_t Hit(size_t blocks, bool exact) {
    const auto task = Search(blocks, exact);
    REQUIRE(task->Wait());
    return task->Prefix().first;
  }

  std::pair<size_t, size_t> AskedAndFound(const std::string& stage) {
    const Counters& counters = *store->counters().at(stage);
    return {counters.lookup_blocks, counters.lookup_hits};
  }
};

}  // namespace

TEST_CASE("every pipeline finds whole chunks and then the longest tail") {
  for (const std::string pipeline : {"Posix", "Cache", "Cache|Posix", "Mooncake", "Mooncake|Posix",
                                     "Cache|Mooncake", "Cache|Mooncake|Posix"}) {
    CAPTURE(pipeline);
    SearchFixture fixture(pipeline);
    fixture.Save({3, 7, 8, 9, 15});
    for (const bool exact : {true, false}) {
      REQUIRE(fixture.Hit(20, exact) == 10);
      REQUIRE(fixture.Hit(9, exact) == 9);
      REQUIRE(fixture.Hit(7, exact) == 4);
      REQUIRE(fixture.Hit(3, exact) == 0);
    }
  }
}

TEST_CASE("a tier and the stage behind it fill each other's holes, and count each block once") {
  for (const std::string front : {"Cache", "Mooncake"}) {
    for (const bool exact : {true, false}) {
      CAPTURE(front);
      CAPTURE(exact);
      SearchFixture fixture(front + "|Posix");
      fixture.Save({3, 11, 17});
      fixture.Reopen();
      fixture.Save({7, 15, 16});
      for (const size_t name : {7, 15, 16}) fixture.RemoveFiles(name);
      REQUIRE(fixture.Hit(30, exact) == 18);
      REQUIRE(fixture.AskedAndFound(front == "Cache" ? "cache" : "mooncake") ==
              std::pair<size_t, size_t>(30, 8));
      REQUIRE(fixture.AskedAndFound("posix") == std::pair<size_t, size_t>(22, 10));
    }
  }
}

TEST_CASE("the memory tier's chunks and tail are found while storage is stalled") {
  SearchFixture fixture("Cache|Posix");
  fixture.options.health.probe_interval = 5ms;
  fixture.Reopen();
  fixture.Save({3, 5});
  fixture.faults->Inject("*", {.hang = true});
  REQUIRE_EVENTUALLY(fixture.State() == Health::State::kStalled);
  const auto task = fixture.Search(12, false);
  REQUIRE(task->Prefix() == std::pair(size_t{6}, kDropped));
  REQUIRE(task->Error() == "storage is not answering");
}

TEST_CASE("a search goes from round to round while nobody asks for it") {
  SearchFixture fixture("Posix");
  fixture.Save({3, 7, 9});
  const auto task = fixture.Search(20, false);
  REQUIRE_EVENTUALLY(fixture.AskedAndFound("posix").second == 10);
}

TEST_CASE("searches can expire, be cancelled or lose their store at any moment") {
  SearchFixture fixture("Cache|Mooncake|Posix");
  fixture.Save({3, 7, 11, 15, 19, 21});
  for (int round = 0; round < 30; ++round) {
    fixture.Reopen();
    std::vector<std::shared_ptr<Task>> tasks;
    for (int i = 0; i < 20; ++i) tasks.push_back(fixture.Search(30, i % 2, i * 100us));
    std::this_thread::sleep_for(round * 30us);
    tasks[round % tasks.size()]->Cancel();
    fixture.store->Close(0s);
    for (const auto& task : tasks) {
      REQUIRE(task->Done());
      REQUIRE(task->Prefix().first <= 22);
    }
  }
}

}  // namespace ucm::testing
