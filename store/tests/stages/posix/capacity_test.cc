// How the collector keeps the stored files within the capacity.
#include <cerrno>

#include "stages/posix/capacity_fixture.h"

namespace ucm::testing {

namespace fs = std::filesystem;

TEST_CASE("capacity holds for several stores in both formats and none deletes too much") {
  CappedFixture fixture(600);
  std::vector<std::unique_ptr<Store>> stores;
  while (stores.size() < 16) stores.push_back(fixture.Open());
  std::atomic<size_t> saved = 0;
  {
    std::vector<std::jthread> servers;
    for (uint8_t server = 0; server < 16; ++server) {
      servers.emplace_back([&, server] {
        for (size_t chain = 0; chain < 8; ++chain) {
          Transfer transfer = fixture.Chain(chain * 10, 10);
          transfer.partition = {{uint8_t(server / 8)}, 0, server % 8u};
          if (server >= 8) {
            transfer.partition.owner = OwnerTag{};
            transfer.memory = fixture.small.chunked;
            for (size_t block : Range(10)) transfer.extents.push_back({block, 1});
          }
          const auto task = stores[server]->Dump(transfer, 60s);
          task->Wait();
          saved += std::ranges::count(task->Outcomes(), kOk);
        }
      });
    }
  }
  REQUIRE(saved == 1280);
  REQUIRE(fixture.Stored() <= 600 * 1.03 + 16);
  REQUIRE_EVENTUALLY(fixture.Stored() <= 600);
  REQUIRE(fixture.Stored() >= 540);
  const auto evicted = [&] {
    size_t files = 0;
    for (const auto& store : stores) files += fixture.CountersOf(*store).evicted_files;
    return files;
  };
  REQUIRE_EVENTUALLY(evicted() == 1280 - fixture.Stored());
}

TEST_CASE("the collector evicts the oldest use first and within it the deepest block") {
  for (size_t cache_bytes : {0, 1 << 20}) {
    CAPTURE(cache_bytes);  // A hit in the memory tier is a use of the file too.
    CappedFixture fixture(100);
    fixture.cache_bytes = cache_bytes;
    fixture.Reopen();
    const int64_t start = WallTimeNs();
    fixture.Save(fixture.Chain(0, 40));
    // This chain is saved in two steps, as a long prompt is.
    fixture.Save(fixture.Chain(100, 20, {start + 1'000'000'000, 0}));
    fixture.Save(fixture.Chain(120, 20, {start + 1'000'000'000, 20}));
    Transfer hit = fixture.Chain(0, 40, {start + 10'000'000'000, 0});
    hit.slots = Range(40);
    Await(fixture.store->Load(hit, 60s));
    REQUIRE_EVENTUALLY(fs::last_write_time(fixture.PathOf(39)) >
                       fs::last_write_time(fixture.PathOf(100)));
    fixture.Save(fixture.Chain(200, 40, {start + 20'000'000'000, 0}));

    REQUIRE_EVENTUALLY(fixture.Stored(100, 40) < 20);
    fixture.store.reset();
    REQUIRE(fixture.Stored(0, 40) == 40);
    REQUIRE(fixture.Stored(200, 40) == 40);
    REQUIRE(fixture.Stored(100, 14) == 14);
    REQUIRE(fixture.Stored(125, 15) == 0);
  }
}

TEST_CASE("a remembered candidate that has been used since its survey is kept") {
  CappedFixture fixture(1000);
  fixture.Plant(0, 980);
  fixture.Reopen();
  fixture.AwaitCollector();
  for (size_t block : Range(20))
    fs::last_write_time(fixture.PathOf(block), fs::file_time_type::clock::now());
  const size_t stats = fixture.faults->Calls("stat");
  fixture.Save(fixture.Chain(1000, 50));
  REQUIRE_EVENTUALLY(fixture.Stored() <= 990);
  REQUIRE(fixture.Stored(0, 20) == 20);
  REQUIRE(fixture.Stored(20, 40) == 0);
  REQUIRE(fixture.faults->Calls("stat") - stats < 500);  // Another survey would make 980.
}

TEST_CASE("both formats in several roots count towards one capacity and one order") {
  CappedFixture fixture(100);
  const std::string top = fixture.root;
  fixture.options.roots = {top + "/a", top + "/b"};
  const Partition formats[] = {{{1}, 0, 0}, {{2}, 0, 0, OwnerTag{9}}};
  const auto at = [&](size_t place) {
    fixture.root = fixture.options.roots[place / 2];
    fixture.partition = formats[place % 2];
  };
  for (size_t place : Range(4)) {
    at(place);
    fixture.Plant(0, 20, 2h);
    fixture.Plant(100, 24, 1h);
  }
  fixture.root = top;
  fixture.Reopen();
  REQUIRE_EVENTUALLY(fixture.Stored() == 98);
  REQUIRE_EVENTUALLY(fixture.CountersOf(*fixture.store).used_bytes == 98 * kFile);
  REQUIRE(fixture.CountersOf(*fixture.store).evicted_bytes == 78 * kFile);
  for (size_t place : Range(4)) {
    at(place);
    CHECK(fixture.Stored(0, 19) == 0);
    CHECK(fixture.Stored(100, 24) == 24);
  }
  fixture.root = top;
}

TEST_CASE("a large store is trimmed in order with one stat for all the shards of a block") {
  // The blocks lie in 64 fans, so each fan has more of them than the ledger remembers.
  constexpr size_t kBlocks = 6400, kShards = 4;
  CappedFixture fixture(kBlocks * kShards * 3 / 10);
  const auto path = [&](size_t block, uint32_t shard) -> fs::path {
    Hash hash = HashOf(block);
    hash[0] = uint8_t(block % 64), hash[1] = 0;
    return names::BlockPath(fixture.root, {hash, {{7}, 0, shard}});
  };
  for (size_t block : Range(kBlocks)) {
    fs::create_directories(path(block, 0).parent_path());
    std::ofstream{path(block, 0)};
    fs::resize_file(path(block, 0), kFile);
    fs::last_write_time(path(block, 0), fs::file_time_type::clock::now() - 1s * (kBlocks - block));
    for (uint32_t shard = 1; shard < kShards; ++shard)
      fs::create_hard_link(path(block, 0), path(block, shard));
  }
  fixture.Reopen();
  const Counters& counters = fixture.CountersOf(*fixture.store);
  REQUIRE_EVENTUALLY(counters.used_bytes > 0);
  REQUIRE_EVENTUALLY(counters.used_bytes <= counters.capacity_bytes);
  fixture.store.reset();
  REQUIRE(fixture.Stored() > 0.29 * kBlocks * kShards);
  REQUIRE(fixture.Stored() <= 0.3 * kBlocks * kShards);
  for (size_t block = kBlocks * 72 / 100; block < kBlocks; ++block)
    REQUIRE(fs::exists(path(block, 3)));
  REQUIRE(fixture.faults->Calls("stat") < 3 * kBlocks);
}

TEST_CASE("files that no tally shows are noticed when they come and when they go") {
  CappedFixture fixture(1000);
  fixture.Reopen();
  fixture.AwaitCollector();
  fixture.Plant(0, 1500);
  REQUIRE_EVENTUALLY(fixture.Stored() <= 1050);
  REQUIRE(fixture.Stored() >= 970);
  fs::rename(fixture.root + "/ucm-adapt-v1", fixture.root + "/pruned");
  REQUIRE_EVENTUALLY(fixture.CountersOf(*fixture.store).used_bytes == 0);
}

TEST_CASE("the collector never deletes a foreign file") {
  CappedFixture fixture(10);
  fixture.Reopen();
  fixture.Save(fixture.Chain(0, 1));
  const fs::path block = fixture.PathOf(0), fan = block.parent_path(), name = block.filename();
  const fs::path foreign_files[] = {
      fan / "notes.txt",
      fan / (name.string() + ".bak"),
      fan / (name.string() + ".0123456789abcdef"),  // A name of format 2, among those of format 1.
      fan / (name.string().substr(0, 64) + ".01.99999999999"),
      fan / (std::string(64, name.string()[0] == 'f' ? 'e' : 'f') + ".0.0"),
      fan.parent_path() / "manifest.json",
      fs::path(fixture.root) / name,
      fs::path(fixture.root) / "ucm-adapt-collector" / "tallies" / "notes.txt",
      fs::path(fixture.root) / "ucm-adapt-v1" / "mine" / fan.filename() / name};
  for (const fs::path& path : foreign_files) {
    fs::create_directories(path.parent_path());
    std::ofstream(path) << std::string(5 * kFile, 'x');
    fs::last_write_time(path, fs::file_time_type::clock::now() - 48h);
  }
  fixture.Save(fixture.Chain(1, 30));
  REQUIRE_EVENTUALLY(fixture.Stored(0, 31) <= 10);
  REQUIRE(fixture.Stored(0, 31) >= 8);
  for (const fs::path& path : foreign_files) REQUIRE(fs::exists(path));
}

TEST_CASE("the smallest capacity applies while its process runs and both name the two values") {
  CappedFixture fixture(256);
  fixture.Plant(0, 200);
  const auto larger = fixture.Open();
  fixture.AwaitCollector();
  fixture.options.capacity_bytes /= 2;
  auto smaller = fixture.Open();
  REQUIRE_EVENTUALLY(fixture.Stored() <= 128);
  REQUIRE_EVENTUALLY(Notices(*larger) == Containing("this one has 2 MiB, and another has 1 MiB"));
  REQUIRE_EVENTUALLY(Notices(*smaller) == Containing("this one has 1 MiB, and another has 2 MiB"));
  smaller.reset();
  REQUIRE_EVENTUALLY(fixture.CountersOf(*larger).limit_bytes == 256 * kFile);
}

TEST_CASE("a writer with no capacity says that another has one") {
  CappedFixture fixture(128);
  fixture.options.lease_timeout = 100ms;
  const auto capped = fixture.Open();
  fixture.options.capacity_bytes = 0;
  fixture.Reopen();
  fixture.Save(fixture.Chain(0, 1));
  REQUIRE_EVENTUALLY(Notices(*fixture.store) ==
                     Containing("this one has no limit, and another has 1 MiB"));
}

TEST_CASE("a use is recorded once in each step and as the present on another user's file") {
  CappedFixture fixture(0);
  fixture.Reopen();
  fixture.Save(fixture.Chain(0, 1));
  fs::last_write_time(fixture.PathOf(0), fs::file_time_type::clock::now() - 1h);
  fixture.faults->Inject("backdate", {.error = EPERM});
  const size_t before = fixture.faults->Calls("backdate");
  const Use use{WallTimeNs() + 1'000'000'000, 0};
  for (int round = 0; round < 50; ++round)
    fixture.store->Touch({fixture.partition, {HashOf(0)}, use});
  REQUIRE_EVENTUALLY(fs::last_write_time(fixture.PathOf(0)) >
                     fs::file_time_type::clock::now() - 1min);
  REQUIRE(fixture.faults->Calls("backdate") == before + 1);
  REQUIRE(fixture.store->TakeNotices().size() == 0);
}

}  // namespace ucm::testing
