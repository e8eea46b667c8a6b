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
    Rig rig;
    Await(rig.Dump({0}));
    damage(rig.Files()[0]);
    CHECK(Await(rig.Load({0})) == Outcomes{kDamaged});
    CHECK(rig.target.Untouched(0) && rig.Files().empty());
    Await(rig.Dump({0}));
    CHECK(Await(rig.Load({0})) == Outcomes{kOk} && rig.target.Holds(0, 0));
  }
}

TEST(AFailedWriteLeavesNothingAndShowsInHealth) {
  for (const char* operation : {"open", "mkdir", "write", "close", "rename"}) {
    Rig rig;
    rig.faults->Inject(operation, {.error = ENOSPC});
    CHECK(Await(rig.Dump({0})) == Outcomes{kFailed});
    CHECK(rig.Files().empty());
    CHECK(rig.State() == Health::State::kFailing);
    CHECK(rig.store->CheckHealth().detail.ends_with("No space left on device"));
    rig.faults->Heal();
    CHECK(Await(rig.Dump({0})) == Outcomes{kOk} && rig.State() == Health::State::kOk);
  }
}

TEST(ARenameThatReportsFailureAfterSucceedingIsAWrite) {
  Rig rig;
  rig.faults->Inject("renamed", {.error = ENOENT});
  CHECK(Await(rig.Dump({0})) == Outcomes{kOk});
}

TEST(AStaleHandleIsAMissAndAReadErrorKeepsTheFile) {
  Rig rig;
  Await(rig.Dump({0}));
  rig.faults->Inject("read", {.error = ESTALE});
  CHECK(Await(rig.Load({0})) == Outcomes{kMissing});
  rig.faults->Inject("read", {.error = EIO});
  CHECK(Await(rig.Load({0})) == Outcomes{kFailed});
  CHECK(rig.target.Untouched(0) && rig.Files().size() == 1);
}

TEST(AReadOnlyMountServesHits) {
  Rig rig;
  Await(rig.Dump({0}));
  for (const char* operation : {"write", "mkdir", "rename", "unlink", "chmod"}) {
    rig.faults->Inject(operation, {.error = EROFS});
  }
  CHECK(Await(rig.Dump({1})) == Outcomes{kFailed});
  CHECK(Await(rig.Lookup({0})) == Outcomes{kOk} && Await(rig.Load({0})) == Outcomes{kOk});
}

TEST(RejectedDirectIoFallsBackWithOneNotice) {
  Rig rig;
  rig.faults->Inject("direct", {.error = EINVAL});
  CHECK(Await(rig.Dump(Range(10))) == Outcomes(10, kOk));
  CHECK(rig.Files().size() == 10 && rig.store->TakeNotices().size() == 1);
  rig.Reopen();
  CHECK(Await(rig.Load(Range(10))) == Outcomes(10, kOk));
  CHECK(rig.store->TakeNotices().size() == 1 && rig.store->TakeNotices().empty());
}

TEST(TwoWritersOfOneBlockLeaveOneWholeFile) {
  Rig rig;
  Store other(NewPosixStage(rig.options, rig.faults));
  rig.faults->Inject("rename", {.hang = true});
  const auto first = rig.Dump({0});
  const auto second = other.Dump(rig.Between(rig.source, {0}), 60s);
  CHECK(Eventually([&] { return rig.faults->Calls("rename") == 2; }));
  CHECK(Await(rig.Lookup({0})) == Outcomes{kMissing});
  rig.faults->Heal();
  CHECK(Await(first) == Outcomes{kOk} && Await(second) == Outcomes{kOk});
  CHECK(rig.Files().size() == 1);
  CHECK(Await(rig.Load({0})) == Outcomes{kOk} && rig.target.Holds(0, 0));
}

TEST(AReadThatReturnsLateLandsNowhere) {
  Rig rig([](PosixOptions& options) { options.transfer_threads = 1; });
  Await(rig.Dump({0, 1}));
  rig.faults->Inject("read", {.hang = true});
  CHECK(Await(rig.Load({0}, 200ms)) == Outcomes{kExpired});
  rig.faults->Heal();
  CHECK(Await(rig.Load({1})) == Outcomes{kOk});  // queued behind the late read
  CHECK(rig.target.Untouched(0));
}

TEST(ADumpReleasesMemoryBeforeItIsWritten) {
  Rig rig;
  rig.faults->Inject("write", {.hang = true});
  const auto task = rig.Dump(Range(8));
  CHECK(Eventually([&] { return task->Released(); }) && !task->Done());
  for (size_t slot : Range(8)) rig.source.Fill(slot, 99);
  rig.faults->Heal();
  CHECK(Await(task) == Outcomes(8, kOk) && Await(rig.Load(Range(8))) == Outcomes(8, kOk));
  for (size_t block : Range(8)) CHECK(rig.target.Holds(block, block));
}

TEST(StuckWritesHoldOnlyTheBudgetAndDoNotStarveLoads) {
  Rig rig([](PosixOptions& options) {
    options.buffer_bytes = 2 * 3 * 24576;  // three files each way
    options.transfer_threads = 16;
  });
  Await(rig.Dump({63}));
  rig.faults->Inject("write", {.hang = true});
  const auto task = rig.Dump(Range(20));
  CHECK(Eventually([&] { return rig.faults->Calls("write") == 1 + 3; }));
  CHECK(Await(rig.Load({63})) == Outcomes{kOk});
  CHECK(!task->Wait(Clock::now() + 100ms) && !task->Released());
  CHECK(rig.faults->Calls("write") == 1 + 3);
  task->Cancel();
  CHECK(task->Done());
}

TEST(ALongLookupLetsAShortOnePass) {
  Rig rig([](PosixOptions& options) { options.lookup_threads = 1; });
  rig.faults->Inject("stat", {.hang = true});
  const auto first = rig.Lookup(Range(100'000)), second = rig.Lookup({0});
  rig.faults->Inject("stat", {.delay = 1ms});
  CHECK(second->Wait(Clock::now() + 30s) && !first->Done());
}

TEST(AFullQueueDropsTheTail) {
  Rig rig([](PosixOptions& options) { options.max_queued_blocks = 4; });
  rig.faults->Inject("open", {.hang = true});
  const Outcomes outcomes = rig.Load(Range(20))->Outcomes();
  CHECK(outcomes[3] == kPending && outcomes[8] == kDropped && outcomes[19] == kDropped);
}

TEST(AStuckMountDropsWorkAtOnceAndComesBackByItself) {
  Rig rig([](PosixOptions& options) { options.health.probe_interval = 5ms; });
  rig.faults->Inject("*", {.hang = true});
  CHECK(Eventually([&] { return rig.State() == Health::State::kStalled; }));
  for (const auto& task : {rig.Lookup({0}), rig.Load({0}), rig.Dump({0})}) {
    CHECK(task->Outcomes() == Outcomes{kDropped});
  }
  rig.faults->Heal();
  CHECK(Eventually([&] { return Await(rig.Dump({0})) == Outcomes{kOk}; }));
}

TEST(ClosingDoesNotWaitForAStuckMount) {
  Rig rig;
  Await(rig.Dump({0}));
  rig.faults->Inject("*", {.hang = true});
  const auto load = rig.Load({0}, 24h), dump = rig.Dump({1}, 24h);
  rig.store->Close(20ms);
  CHECK(load->Outcomes() == Outcomes{kCancelled} && dump->Outcomes() == Outcomes{kCancelled});
}

TEST(AVanishedRootIsReportedAndNotRecreated) {
  Rig rig([](PosixOptions& options) { options.health.probe_interval = 5ms; });
  fs::remove(rig.root);
  CHECK(Eventually([&] { return rig.State() != Health::State::kOk; }));
  CHECK(Await(rig.Dump({0})) != Outcomes{kOk} && !fs::exists(rig.root));
}

TEST(OnlyAbandonedTemporaryFilesAreCollected) {
  Rig rig;
  Await(rig.Dump({0}));
  const fs::path block = rig.Files()[0], directory = block.parent_path();
  fs::remove(block);
  const std::string old = ".tmp-" + std::string(32, '0'), fresh = ".tmp-" + std::string(32, '1');
  for (const char* name : {old.c_str(), fresh.c_str(), ".tmp-notes"})
    std::ofstream(directory / name) << 1;
  for (const char* name : {old.c_str(), ".tmp-notes"}) {
    fs::last_write_time(directory / name, fs::file_time_type::clock::now() - 2h);
  }
  rig.Reopen();
  Await(rig.Dump({0}));
  CHECK(!fs::exists(directory / old));
  CHECK(fs::exists(directory / fresh) && fs::exists(directory / ".tmp-notes"));
}

TEST(FilesBelongToOwnerAndGroupWhateverTheUmask) {
  for (mode_t mask : {0, 022, 077}) {
    Rig rig;
    const mode_t before = umask(mask);
    Await(rig.Dump({0}));
    umask(before);
    CHECK(rig.Files().size() == 1);
    for (const auto& entry : fs::recursive_directory_iterator(rig.root)) {
      CHECK(entry.status().permissions() == fs::perms(entry.is_directory() ? 02770 : 0660));
    }
  }
}

}  // namespace ucm::testing
