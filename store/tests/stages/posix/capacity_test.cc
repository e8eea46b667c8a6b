#include <cerrno>
#include <fstream>

#include "format/names.h"
#include "store_fixture.h"

namespace ucm::testing {
namespace {

namespace fs = std::filesystem;

constexpr size_t kFile = 8192;

struct CappedRig : Rig {
  explicit CappedRig(size_t files)
      : Rig([&](PosixOptions& o) { o.capacity_bytes = files * kFile, o.direct_io = false; }) {}

  // Blocks [first, first + count) of a chain.
  Transfer Chain(size_t first, size_t count, Use use = {WallTimeNs(), 0}) const {
    Transfer transfer{partition, {},      small.memory, std::vector<size_t>(count),
                      {0, 1},    nullptr, use};
    for (size_t i = 0; i < count; ++i) transfer.hashes.push_back(HashOf(first + i));
    return transfer;
  }

  void Save(const Transfer& transfer) {
    CHECK(Await(store->Dump(transfer, 60s)) == Outcomes(transfer.hashes.size(), kOk));
  }

  fs::path PathOf(size_t block) const { return names::BlockPath(root, {HashOf(block), partition}); }
  size_t Stored(size_t first, size_t count) const {
    return std::ranges::count_if(Range(count),
                                 [&](size_t i) { return fs::exists(PathOf(first + i)); });
  }

  Slots small{Slots::Sizes{{100}}};
};

}  // namespace

TEST(CapacityHoldsForSeveralStoresAndNamespacesAndNoneOverDeletes) {
  CappedRig rig(300);
  {
    std::vector<std::jthread> servers;
    for (uint8_t server = 0; server < 16; ++server) {
      servers.emplace_back([&, server] {
        Store store(NewPosixStage(rig.options, rig.faults));
        for (size_t chain = 0; chain < 5; ++chain) {
          Transfer transfer = rig.Chain(chain * 10, 10);
          transfer.partition = {{uint8_t(server / 8)}, 0, server % 8u};
          store.Dump(transfer, 60s)->Wait();
        }
      });
    }
  }
  CHECK(rig.faults->Calls("rename") == 800);
  CHECK(rig.Files().size() >= 270 && rig.Files().size() <= 330);
}

TEST(CapacityTakesTheOldestUseFirstAndATailBeforeItsHead) {
  for (size_t cache_bytes : {0, 1 << 20}) {  // a hit in memory is a use too
    CappedRig rig(100);
    rig.cache_bytes = cache_bytes;
    rig.Reopen();
    const int64_t start = WallTimeNs();
    rig.Save(rig.Chain(0, 40));
    // Saved in two steps, as a long prompt is.
    rig.Save(rig.Chain(100, 20, {start + 1, 0}));
    rig.Save(rig.Chain(120, 20, {start + 1, 20}));
    std::this_thread::sleep_for(20ms);
    Transfer hit = rig.Chain(0, 40);
    hit.slots = Range(40);
    Await(rig.store->Load(hit, 60s));
    CHECK(Eventually([&] {
      return fs::last_write_time(rig.PathOf(39)) > fs::last_write_time(rig.PathOf(100));
    }));
    rig.Save(rig.Chain(200, 40));

    CHECK(Eventually([&] { return rig.Stored(100, 40) < 20; }));
    rig.store.reset();
    CHECK(rig.Stored(0, 40) == 40 && rig.Stored(200, 40) == 40 && rig.Stored(100, 14) == 14);
    CHECK(rig.Stored(125, 15) == 0);
  }
}

TEST(CapacityIsJudgedFromASampleOfALargeStore) {
  CappedRig rig(20'000);
  rig.partition.shard = 0;
  rig.Save(rig.Chain(0, 1));
  rig.store.reset();
  for (size_t block = 1; block < 24'000; ++block) {
    fs::create_directories(rig.PathOf(block).parent_path());
    fs::create_hard_link(rig.PathOf(0), rig.PathOf(block));
  }
  const size_t stats = rig.faults->Calls("stat");
  rig.Reopen();
  std::this_thread::sleep_for(20ms);
  CHECK(rig.faults->Calls("stat") == stats);  // starting scans nothing
  // Every time is the same, as on a file system that keeps only seconds.
  rig.Save(rig.Chain(24'000, 1));
  CHECK(Eventually([&] { return rig.faults->Calls("stat") > stats + 8192 + 24'000; }));
  CHECK(rig.Stored(0, 24'001) > 18'000 && rig.Stored(0, 24'001) < 20'400 && rig.Stored(24'000, 1));
}

TEST(CapacityNeverDeletesAFileThatIsNotOurs) {
  CappedRig rig(10);
  rig.Save(rig.Chain(0, 1));
  const fs::path block = rig.PathOf(0), fan = block.parent_path(), name = block.filename();
  const fs::path strangers[] = {
      fan / "notes.txt",
      fan / (name.string() + ".bak"),
      fan / (std::string(64, name.string()[0] == 'f' ? 'e' : 'f') + ".0.0"),
      fan.parent_path() / "manifest.json",
      fs::path(rig.root) / name,
      fs::path(rig.root) / "ucm-adapt-v1" / "mine" / fan.filename() / name};
  for (const fs::path& path : strangers) {
    fs::create_directories(path.parent_path());
    std::ofstream(path) << std::string(5 * kFile, 'x');
    fs::last_write_time(path, fs::file_time_type::clock::now() - 48h);
  }
  rig.Save(rig.Chain(1, 30));
  CHECK(Eventually([&] { return rig.Stored(0, 31) <= 10; }) && rig.Stored(0, 31) >= 8);
  for (const fs::path& path : strangers) CHECK(fs::exists(path));
}

TEST(AWriterWaitsForACollectorThatHasFallenBehind) {
  CappedRig rig(100);
  rig.Save(rig.Chain(0, 1));
  rig.faults->Inject("list", {.hang = true});
  Await(rig.store->Dump(rig.Chain(1, 50), 300ms));
  CHECK(rig.faults->Calls("rename") <= 9);  // a sixteenth of the room, and a block
}

TEST(AUseIsRecordedOnceAStepAndAsNowOnAnotherUsersFile) {
  CappedRig rig(0);
  rig.Save(rig.Chain(0, 1));
  fs::last_write_time(rig.PathOf(0), fs::file_time_type::clock::now() - 1h);
  rig.faults->Inject("backdate", {.error = EPERM});
  const size_t before = rig.faults->Calls("backdate");
  const Use use{WallTimeNs() + 1'000'000'000, 0};
  for (int round = 0; round < 50; ++round) rig.store->Touch(rig.partition, {HashOf(0)}, use);
  CHECK(Eventually([&] {
    return fs::last_write_time(rig.PathOf(0)) > fs::file_time_type::clock::now() - 1min;
  }));
  CHECK(rig.faults->Calls("backdate") == before + 1 && rig.store->TakeNotices().empty());
}

}  // namespace ucm::testing
