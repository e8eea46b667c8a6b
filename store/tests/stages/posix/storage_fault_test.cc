// What the Posix stage must do when storage misbehaves.
#include <sys/stat.h>

#include <cerrno>
#include <fstream>

#include "store_fixture.h"

namespace ucm::testing {

namespace fs = std::filesystem;

TEST(ADamagedBlockIsAMissAndIsWrittenAgain) {
  const std::function<void(const fs::path&)> damages[] = {
      [](auto& path) { std::fstream(path).seekp(5000).put('x').put('y'); },
      [](auto& path) { fs::resize_file(path, 5001); },
      [](auto& path) { fs::resize_file(path, fs::file_size(path) + 1); },
      [](auto& path) { fs::resize_file(path, 0); },
      [](auto& path) {
        const std::string zeros(fs::file_size(path), '\0');
        std::ofstream(path) << zeros;
      },
  };
  for (const auto& damage : damages) {
    StoreFixture fixture;
    Await(fixture.Dump({0}));
    damage(fixture.Files()[0]);
    CHECK(Await(fixture.Load({0})) == Outcomes{kDamaged});
    CHECK(fixture.target.Untouched(0) && fixture.Files().empty());
    Await(fixture.Dump({0}));
    CHECK(Await(fixture.Load({0})) == Outcomes{kOk} && fixture.target.Holds(0, 0));
  }
}

TEST(AFailedWriteLeavesNothingAndShowsInHealth) {
  for (const char* operation : {"open", "mkdir", "write", "close", "rename"}) {
    StoreFixture fixture;
    fixture.faults->Inject(operation, {.error = ENOSPC});
    CHECK(Await(fixture.Dump({0})) == Outcomes{kFailed});
    CHECK(fixture.Files().empty());
    CHECK(fixture.State() == Health::State::kFailing);
    CHECK(fixture.store->CheckHealth().detail.ends_with("No space left on device"));
    fixture.faults->Heal();
    CHECK(Await(fixture.Dump({0})) == Outcomes{kOk} && fixture.State() == Health::State::kOk);
  }
}

TEST(ARenameThatReportsFailureAfterSucceedingIsAWrite) {
  StoreFixture fixture;
  fixture.faults->Inject("renamed", {.error = ENOENT});
  CHECK(Await(fixture.Dump({0})) == Outcomes{kOk});
}

TEST(AStaleHandleIsAMissAndAReadErrorKeepsTheFile) {
  StoreFixture fixture;
  Await(fixture.Dump({0}));
  fixture.faults->Inject("read", {.error = ESTALE});
  CHECK(Await(fixture.Load({0})) == Outcomes{kMissing});
  fixture.faults->Inject("read", {.error = EIO});
  CHECK(Await(fixture.Load({0})) == Outcomes{kFailed});
  CHECK(fixture.target.Untouched(0) && fixture.Files().size() == 1);
}

TEST(AReadOnlyMountServesHits) {
  StoreFixture fixture;
  Await(fixture.Dump({0}));
  for (const char* operation : {"write", "mkdir", "rename", "unlink", "chmod"}) {
    fixture.faults->Inject(operation, {.error = EROFS});
  }
  CHECK(Await(fixture.Dump({1})) == Outcomes{kFailed});
  CHECK(Await(fixture.Lookup({0})) == Outcomes{kOk} && Await(fixture.Load({0})) == Outcomes{kOk});
}

TEST(RejectedDirectIoFallsBackWithOneNotice) {
  StoreFixture fixture;
  fixture.faults->Inject("direct", {.error = EINVAL});
  CHECK(Await(fixture.Dump(Range(10))) == Outcomes(10, kOk));
  CHECK(fixture.Files().size() == 10 && fixture.store->TakeNotices().size() == 1);
  fixture.Reopen();
  CHECK(Await(fixture.Load(Range(10))) == Outcomes(10, kOk));
  CHECK(fixture.store->TakeNotices().size() == 1 && fixture.store->TakeNotices().empty());
}

TEST(TwoWritersOfOneBlockLeaveOneWholeFile) {
  StoreFixture fixture;
  Store other(NewPosixStage(fixture.options, fixture.faults));
  fixture.faults->Inject("rename", {.hang = true});
  const auto first = fixture.Dump({0});
  const auto second = other.Dump(fixture.TransferOf(fixture.source, {0}), 60s);
  CHECK(Eventually([&] { return fixture.faults->Calls("rename") == 2; }));
  CHECK(Await(fixture.Lookup({0})) == Outcomes{kMissing});
  fixture.faults->Heal();
  CHECK(Await(first) == Outcomes{kOk} && Await(second) == Outcomes{kOk});
  CHECK(fixture.Files().size() == 1);
  CHECK(Await(fixture.Load({0})) == Outcomes{kOk} && fixture.target.Holds(0, 0));
}

TEST(AReadThatReturnsLateLandsNowhere) {
  StoreFixture fixture([](PosixOptions& options) { options.transfer_threads = 1; });
  Await(fixture.Dump({0, 1}));
  fixture.faults->Inject("read", {.hang = true});
  CHECK(Await(fixture.Load({0}, 200ms)) == Outcomes{kExpired});
  fixture.faults->Heal();
  CHECK(Await(fixture.Load({1})) == Outcomes{kOk});  // queued behind the late read
  CHECK(fixture.target.Untouched(0));
}

TEST(ADumpReleasesMemoryBeforeItIsWritten) {
  StoreFixture fixture;
  fixture.faults->Inject("write", {.hang = true});
  const auto task = fixture.Dump(Range(8));
  CHECK(Eventually([&] { return task->Released(); }) && !task->Done());
  for (size_t slot : Range(8)) fixture.source.Fill(slot, 99);
  fixture.faults->Heal();
  CHECK(Await(task) == Outcomes(8, kOk) && Await(fixture.Load(Range(8))) == Outcomes(8, kOk));
  for (size_t block : Range(8)) CHECK(fixture.target.Holds(block, block));
}

TEST(StuckWritesHoldOnlyTheBudgetAndDoNotStarveLoads) {
  StoreFixture fixture([](PosixOptions& options) {
    options.buffer_bytes = 2 * 3 * 24576;  // three files each way
    options.transfer_threads = 16;
  });
  Await(fixture.Dump({63}));
  fixture.faults->Inject("write", {.hang = true});
  const auto task = fixture.Dump(Range(20));
  CHECK(Eventually([&] { return fixture.faults->Calls("write") == 1 + 3; }));
  CHECK(Await(fixture.Load({63})) == Outcomes{kOk});
  CHECK(!task->Wait(Clock::now() + 100ms) && !task->Released());
  CHECK(fixture.faults->Calls("write") == 1 + 3);
  task->Cancel();
  CHECK(task->Done());
}

TEST(ALongLookupLetsAShortOnePass) {
  StoreFixture fixture([](PosixOptions& options) { options.lookup_threads = 1; });
  fixture.faults->Inject("stat", {.hang = true});
  const auto first = fixture.Lookup(Range(100'000)), second = fixture.Lookup({0});
  fixture.faults->Inject("stat", {.delay = 1ms});
  CHECK(second->Wait(Clock::now() + 30s) && !first->Done());
}

TEST(AFullQueueDropsTheTail) {
  StoreFixture fixture([](PosixOptions& options) { options.max_queued_blocks = 4; });
  fixture.faults->Inject("open", {.hang = true});
  const Outcomes outcomes = fixture.Load(Range(20))->Outcomes();
  CHECK(outcomes[3] == kPending && outcomes[8] == kDropped && outcomes[19] == kDropped);
}

TEST(AStuckMountDropsWorkAtOnceAndComesBackByItself) {
  StoreFixture fixture([](PosixOptions& options) { options.health.probe_interval = 5ms; });
  fixture.faults->Inject("*", {.hang = true});
  CHECK(Eventually([&] { return fixture.State() == Health::State::kStalled; }));
  for (const auto& task : {fixture.Lookup({0}), fixture.Load({0}), fixture.Dump({0})}) {
    CHECK(task->Outcomes() == Outcomes{kDropped});
  }
  fixture.faults->Heal();
  CHECK(Eventually([&] { return Await(fixture.Dump({0})) == Outcomes{kOk}; }));
}

TEST(ClosingDoesNotWaitForAStuckMount) {
  StoreFixture fixture;
  Await(fixture.Dump({0}));
  fixture.faults->Inject("*", {.hang = true});
  const auto load = fixture.Load({0}, 24h), dump = fixture.Dump({1}, 24h);
  fixture.store->Close(20ms);
  CHECK(load->Outcomes() == Outcomes{kCancelled} && dump->Outcomes() == Outcomes{kCancelled});
}

TEST(AVanishedRootIsReportedAndNotRecreated) {
  StoreFixture fixture([](PosixOptions& options) { options.health.probe_interval = 5ms; });
  fs::remove(fixture.root);
  CHECK(Eventually([&] { return fixture.State() != Health::State::kOk; }));
  CHECK(Await(fixture.Dump({0})) != Outcomes{kOk} && !fs::exists(fixture.root));
}

TEST(OnlyAbandonedTemporaryFilesAreCollected) {
  StoreFixture fixture;
  Await(fixture.Dump({0}));
  const fs::path block = fixture.Files()[0], directory = block.parent_path();
  fs::remove(block);
  const std::string old = ".tmp-" + std::string(32, '0'), fresh = ".tmp-" + std::string(32, '1');
  for (const char* name : {old.c_str(), fresh.c_str(), ".tmp-notes"})
    std::ofstream(directory / name) << 1;
  for (const char* name : {old.c_str(), ".tmp-notes"}) {
    fs::last_write_time(directory / name, fs::file_time_type::clock::now() - 2h);
  }
  fixture.Reopen();
  Await(fixture.Dump({0}));
  CHECK(!fs::exists(directory / old));
  CHECK(fs::exists(directory / fresh) && fs::exists(directory / ".tmp-notes"));
}

TEST(FilesBelongToOwnerAndGroupWhateverTheUmask) {
  for (mode_t mask : {0, 022, 077}) {
    StoreFixture fixture;
    const mode_t before = umask(mask);
    Await(fixture.Dump({0}));
    umask(before);
    CHECK(fixture.Files().size() == 1);
    for (const auto& entry : fs::recursive_directory_iterator(fixture.root)) {
      CHECK(entry.status().permissions() == fs::perms(entry.is_directory() ? 02770 : 0660));
    }
  }
}

}  // namespace ucm::testing
