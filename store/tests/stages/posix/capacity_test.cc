// How the collector keeps the block files within the capacity.
#include <cerrno>
#include <fstream>

#include "format/names.h"
#include "store_fixture.h"

namespace ucm::testing {
namespace {

namespace fs = std::filesystem;

constexpr size_t kFile = 8192;

struct CappedFixture : StoreFixture {
  explicit CappedFixture(size_t files)
      : StoreFixture(
            [&](PosixOptions& o) { o.capacity_bytes = files * kFile, o.direct_io = false; }) {}

  // Returns a transfer of `count` blocks of a chain, starting at block `first`.
  Transfer Chain(size_t first, size_t count, Use use = {WallTimeNs(), 0}) const {
    Transfer transfer{{partition, {}, use}, small.memory, std::vector<size_t>(count), {0, 1}};
    for (size_t i = 0; i < count; ++i) transfer.hashes.push_back(HashOf(first + i));
    return transfer;
  }

  void Save(const Transfer& transfer) {
    REQUIRE(Await(store->Dump(transfer, 60s)) == Outcomes(transfer.hashes.size(), kOk));
  }

  fs::path PathOf(size_t block) const { return names::BlockPath(root, {HashOf(block), partition}); }
  size_t Stored(size_t first, size_t count) const {
    return std::ranges::count_if(Range(count),
                                 [&](size_t i) { return fs::exists(PathOf(first + i)); });
  }

  Slots small{Slots::Sizes{{100}}};
};

}  // namespace

TEST_CASE("capacity holds for several stores and namespaces and none deletes too much") {
  CappedFixture fixture(300);
  {
    std::vector<std::jthread> servers;
    for (uint8_t server = 0; server < 16; ++server) {
      servers.emplace_back([&, server] {
        Store store(NewPosixStage(fixture.options, fixture.faults));
        for (size_t chain = 0; chain < 5; ++chain) {
          Transfer transfer = fixture.Chain(chain * 10, 10);
          transfer.partition = {{uint8_t(server / 8)}, 0, server % 8u};
          store.Dump(transfer, 60s)->Wait();
        }
      });
    }
  }
  REQUIRE(fixture.faults->Calls("rename") == 800);
  REQUIRE(fixture.Files().size() >= 270);
  REQUIRE(fixture.Files().size() <= 330);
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
    fixture.Save(fixture.Chain(100, 20, {start + 1, 0}));
    fixture.Save(fixture.Chain(120, 20, {start + 1, 20}));
    std::this_thread::sleep_for(20ms);
    Transfer hit = fixture.Chain(0, 40);
    hit.slots = Range(40);
    Await(fixture.store->Load(hit, 60s));
    REQUIRE_EVENTUALLY(fs::last_write_time(fixture.PathOf(39)) >
                       fs::last_write_time(fixture.PathOf(100)));
    fixture.Save(fixture.Chain(200, 40));

    REQUIRE_EVENTUALLY(fixture.Stored(100, 40) < 20);
    fixture.store.reset();
    REQUIRE(fixture.Stored(0, 40) == 40);
    REQUIRE(fixture.Stored(200, 40) == 40);
    REQUIRE(fixture.Stored(100, 14) == 14);
    REQUIRE(fixture.Stored(125, 15) == 0);
  }
}

TEST_CASE("capacity is judged from a sample of a large store") {
  CappedFixture fixture(20'000);
  fixture.partition.shard = 0;
  fixture.Save(fixture.Chain(0, 1));
  fixture.store.reset();
  for (size_t block = 1; block < 24'000; ++block) {
    fs::create_directories(fixture.PathOf(block).parent_path());
    fs::create_hard_link(fixture.PathOf(0), fixture.PathOf(block));
  }
  const size_t stats = fixture.faults->Calls("stat");
  fixture.Reopen();
  std::this_thread::sleep_for(20ms);
  REQUIRE(fixture.faults->Calls("stat") == stats);  // Opening the store scans nothing.
  // The hard links all have the same time, as files do on a file system that keeps only seconds.
  fixture.Save(fixture.Chain(24'000, 1));
  REQUIRE_EVENTUALLY(fixture.faults->Calls("stat") > stats + 8192 + 24'000);
  REQUIRE(fixture.Stored(0, 24'001) > 18'000);
  REQUIRE(fixture.Stored(0, 24'001) < 20'400);
  REQUIRE(fixture.Stored(24'000, 1) == 1);
}

TEST_CASE("the collector never deletes a foreign file") {
  CappedFixture fixture(10);
  fixture.Save(fixture.Chain(0, 1));
  const fs::path block = fixture.PathOf(0), fan = block.parent_path(), name = block.filename();
  const fs::path foreign_files[] = {
      fan / "notes.txt",
      fan / (name.string() + ".bak"),
      fan / (std::string(64, name.string()[0] == 'f' ? 'e' : 'f') + ".0.0"),
      fan.parent_path() / "manifest.json",
      fs::path(fixture.root) / name,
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

TEST_CASE("a writer waits for a collector that has fallen behind") {
  CappedFixture fixture(100);
  fixture.Save(fixture.Chain(0, 1));
  fixture.faults->Inject("list", {.hang = true});
  Await(fixture.store->Dump(fixture.Chain(1, 50), 300ms));
  REQUIRE(fixture.faults->Calls("rename") <= 9);  // A sixteenth of the free room, plus one block.
}

TEST_CASE("a use is recorded once in each step and as the present on another user's file") {
  CappedFixture fixture(0);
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
