// What every pipeline must do, on every kind of device, when nothing goes wrong.
#include <cstring>
#include <set>

#include "devices/portable_device.h"
#include "store_fixture.h"
#include "ucm/cuda_device.h"

namespace ucm::testing {
namespace {

// If blocks have to last, only on those that end in files.
void OnEachPipeline(bool lasting, void (*body)(StoreFixture&)) {
  for (const std::string pipeline : {"Posix", "Compress|Posix", "Cache|Posix", "Cache", "Mooncake",
                                     "Mooncake|Posix", "Cache|Mooncake", "Cache|Mooncake|Posix"}) {
    if (lasting && !pipeline.ends_with("Posix")) continue;
    // Only the first stage meets the device, so one pipeline for each kind of stage will do.
    const bool is_first_of_its_kind =
        pipeline == "Posix" || pipeline == "Cache|Posix" || pipeline == "Mooncake|Posix";
    if (Slots::device != HostDevice() && !is_first_of_its_kind) continue;
    StoreFixture fixture;
    fixture.options.compress = pipeline.starts_with("Compress");
    fixture.cache_bytes = pipeline.starts_with("Cache") ? 4 << 20 : 0;
    fixture.mooncake = pipeline.find("Mooncake") != pipeline.npos;
    if (!pipeline.ends_with("Posix")) fixture.options.roots.clear();
    fixture.Reopen();
    body(fixture);
  }
}

// In torch's place, with a staging buffer that cuts runs in two.
void ServeByMemcpy(PortableDevice& device) {
  std::vector<std::byte> staging(7000);
  while (const CopyBatch* batch = device.queue.Take()) {
    const bool to_engine = batch->direction == Device::Direction::kToEngine;
    for (const StagedRuns& staged : StagedRuns::Split(batch->runs, staging.size())) {
      if (to_engine) staged.Pack(staging.data());
      for (std::byte* at = staging.data(); const Device::Run& run : staged.runs()) {
        auto* engine = reinterpret_cast<std::byte*>(run.engine);
        std::memcpy(to_engine ? engine : at, to_engine ? at : engine, run.size);
        at += run.size;
      }
      if (!to_engine) staged.Unpack(staging.data());
    }
    device.queue.End(*batch, {});
  }
}

void OnEachDevice(bool lasting, void (*body)(StoreFixture&)) {
  OnEachPipeline(lasting, body);

  StandInReset(13000);
  const auto portable = std::make_shared<PortableDevice>("host", "memcpy", 2, 60s);
  const std::jthread first(ServeByMemcpy, std::ref(*portable));
  const std::jthread second(ServeByMemcpy, std::ref(*portable));
  const std::shared_ptr<void> restore(nullptr, [&](void*) {
    portable->queue.Close();
    Slots::device = HostDevice();
  });
  for (const auto& device :
       {std::shared_ptr<Device>(portable), NewCudaDevice({0, 2, CudaCopy::kBatch, 60s})}) {
    Slots::device = device;
    OnEachPipeline(lasting, body);
  }
  CHECK(!*StandInViolation());
}

}  // namespace

#define PIPELINE_TEST(name, lasting)              \
  void name##On(StoreFixture& fixture);           \
  TEST(name) { OnEachDevice(lasting, name##On); } \
  void name##On(StoreFixture& fixture)

TEST(BlocksRoundTripAcrossARestart) {
  for (bool direct : {true, false}) {
    StoreFixture fixture([&](PosixOptions& options) { options.direct_io = direct; });
    CHECK(Await(fixture.Dump(Range(40))) == Outcomes(40, kOk));
    fixture.Reopen();
    CHECK(Await(fixture.Load(Range(40))) == Outcomes(40, kOk));
    for (size_t block : Range(40)) CHECK(fixture.target.Holds(block, block));
    CHECK(fixture.Files().size() == 40);
    CHECK(direct || fixture.faults->Calls("direct") == 0);
  }
}

TEST(EitherFormIsReadWhateverTheSetting) {
  for (bool compress : {true, false}) {
    StoreFixture fixture([&](PosixOptions& options) { options.compress = compress; });
    Await(fixture.Dump({0}));
    CHECK((std::filesystem::file_size(fixture.Files()[0]) < 24576) == compress);
    fixture.options.compress = !compress;
    fixture.Reopen();
    CHECK(Await(fixture.Load({0})) == Outcomes{kOk} && fixture.target.Holds(0, 0));
  }
}

PIPELINE_TEST(AnEmptyBatchIsDone, false) {
  CHECK(fixture.Lookup({})->Done() && fixture.Load({})->Done() && fixture.Dump({})->Done());
}

PIPELINE_TEST(EachBlockHasItsOwnOutcome, false) {
  Await(fixture.Dump({0, 2}));
  CHECK(Await(fixture.Lookup({0, 1, 2})) == Outcomes{kOk, kMissing, kOk});
  CHECK(Await(fixture.Load({0, 1, 2})) == Outcomes{kOk, kMissing, kOk});
  CHECK(fixture.target.Untouched(1));
}

TEST(APrefixLookupStopsAtTheFirstMiss) {
  StoreFixture fixture;
  Await(fixture.Dump({0, 2}));
  const size_t before = fixture.faults->Calls("stat");
  CHECK(Await(fixture.Lookup({0, 1, 2}, true)) == Outcomes{kOk, kMissing, kMissing});
  CHECK(fixture.faults->Calls("stat") == before + 2);
}

PIPELINE_TEST(ALongPrefixLookupFindsTheWholeRun, false) {
  Await(fixture.Dump({0}));
  std::vector<size_t> blocks(1000, 0);
  blocks[700] = 1;
  const Outcomes outcomes = Await(fixture.Lookup(blocks, true));
  CHECK(std::ranges::count(outcomes.begin(), outcomes.begin() + 700, kOk) == 700);
  CHECK(outcomes[700] == kMissing);
}

PIPELINE_TEST(ABlockIsPresentOnlyWithEveryShard, false) {
  Query query{{fixture.partition}, {HashOf(0), HashOf(1)}, false};
  Await(fixture.Dump({0, 1}));
  ++fixture.partition.shard;
  query.partitions.push_back(fixture.partition);
  Await(fixture.Dump({1}));
  CHECK(Await(fixture.store->Lookup(query, 60s)) == Outcomes{kMissing, kOk});
}

PIPELINE_TEST(ALoadFillsOnlyTheNamedParts, false) {
  Await(fixture.Dump({5}));
  for (size_t first = 0; first < 3; ++first) {
    for (size_t end = first + 1; end <= 3; ++end) {
      Slots slots;
      Transfer transfer = fixture.TransferOf(slots, {5});
      transfer.parts = {first, end};
      CHECK(Await(fixture.store->Load(transfer, 60s)) == Outcomes{kOk});
      CHECK(slots.Holds(5, 5, {first, end}));
    }
  }
}

PIPELINE_TEST(AStoredBlockIsNotWrittenAgain, true) {
  Await(fixture.Dump({0}));
  CHECK(Await(fixture.Dump({0})) == Outcomes{kOk});
  CHECK(fixture.faults->Calls("rename") == 1);
}

PIPELINE_TEST(FiftyLoadsOfOneBlockReadItOnce, true) {
  Await(fixture.Dump({0}));
  fixture.Reopen();
  fixture.faults->Inject("read", {.hang = true});
  std::vector<std::shared_ptr<Task>> tasks;
  for (size_t slot : Range(50)) {
    Transfer transfer = fixture.TransferOf(fixture.target, {0});
    transfer.slots = {slot};
    tasks.push_back(fixture.store->Load(transfer, 60s));
  }
  tasks[0]->Cancel();  // the others must not depend on the first
  fixture.faults->Heal();
  for (size_t slot = 1; slot < 50; ++slot) {
    CHECK(Await(tasks[slot]) == Outcomes{kOk} && fixture.target.Holds(slot, 0));
  }
  CHECK(fixture.target.Untouched(0));
  CHECK(fixture.faults->Calls("read") == 1);
}

TEST(SeveralRootsShareTheBlocksInAnyOrder) {
  StoreFixture fixture(
      [](PosixOptions& o) { o.roots = {o.roots[0] + "/a", o.roots[0] + "/b", o.roots[0] + "/c"}; });
  Await(fixture.Dump(Range(64)));
  std::set<char> used;
  for (const auto& file : fixture.Files()) used.insert(file.string()[fixture.root.size() + 1]);
  CHECK(used.size() == 3);

  std::ranges::reverse(fixture.options.roots);
  fixture.Reopen();
  CHECK(Await(fixture.Load(Range(64))) == Outcomes(64, kOk));

  // Taking a root away loses that root's blocks and no others.
  std::filesystem::remove_all(fixture.options.roots.back());
  fixture.options.roots.pop_back();
  fixture.Reopen();
  CHECK(std::ranges::count(Await(fixture.Lookup(Range(64))), kOk) == std::ssize(fixture.Files()));
}

TEST(ABlockLargerThanTheBufferBudgetStillMoves) {
  StoreFixture fixture([](PosixOptions& options) { options.buffer_bytes = 1; });
  CHECK(Await(fixture.Dump(Range(8))) == Outcomes(8, kOk));
  CHECK(Await(fixture.Load(Range(8))) == Outcomes(8, kOk));
}

PIPELINE_TEST(MalformedRequestsAreRejected, false) {
  CHECK(Throws<std::invalid_argument>([&] { fixture.Load({Slots::kCount}); }));
  Transfer transfer = fixture.TransferOf(fixture.target, {0});
  transfer.parts = {2, 4};
  CHECK(Throws<std::invalid_argument>([&] { fixture.store->Load(transfer, 1s); }));
  transfer.slots.clear();
  CHECK(Throws<std::invalid_argument>([&] { fixture.store->Dump(transfer, 1s); }));
  fixture.store->Close(0s);
  CHECK(Throws<std::logic_error>([&] { fixture.Lookup({0}); }));
}

PIPELINE_TEST(ClosingDrainsPendingDumps, true) {
  fixture.faults->Inject("write", {.delay = 5ms});
  fixture.Dump(Range(20));
  fixture.store->Close(60s);
  CHECK(fixture.Files().size() == 20);
}

PIPELINE_TEST(ConcurrentCallersAgreeWithASetOfBlocks, false) {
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
  CHECK(wrong == 0 && hits > 50);
}

}  // namespace ucm::testing
