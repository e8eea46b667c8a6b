// What the Posix stage must do when storage misbehaves.
#include <sys/stat.h>

#include <cerrno>
#include <fstream>

#include "stages/chunk_transfers.h"

namespace ucm::testing {

namespace fs = std::filesystem;

TEST_CASE("a damaged block is a miss and is written again") {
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
  for (size_t kind = 0; kind < std::size(damages); ++kind) {
    CAPTURE(kind);
    StoreFixture fixture;
    Await(fixture.Dump({0}));
    damages[kind](fixture.Files()[0]);
    REQUIRE(Await(fixture.Load({0})) == Outcomes{kDamaged});
    REQUIRE(fixture.target.Untouched(0));
    REQUIRE(fixture.Files().size() == 0);
    Await(fixture.Dump({0}));
    REQUIRE(Await(fixture.Load({0})) == Outcomes{kOk});
    REQUIRE(fixture.target.Holds(0, 0));
  }
}

TEST_CASE("a failed write leaves nothing and shows in health") {
  for (const std::string operation : {"open", "mkdir", "write", "close", "rename"}) {
    CAPTURE(operation);
    StoreFixture fixture;
    fixture.faults->Inject(operation, {.error = ENOSPC});
    REQUIRE(Await(fixture.Dump({0})) == Outcomes{kFailed});
    REQUIRE(fixture.Files().size() == 0);
    REQUIRE(fixture.State() == Health::State::kFailing);
    REQUIRE(fixture.store->CheckHealth().detail == EndingWith("No space left on device"));
    fixture.faults->Heal();
    REQUIRE(Await(fixture.Dump({0})) == Outcomes{kOk});
    REQUIRE(fixture.State() == Health::State::kOk);
  }
}

TEST_CASE("a rename that reports failure after succeeding is a write") {
  StoreFixture fixture;
  fixture.faults->Inject("renamed", {.error = ENOENT});
  REQUIRE(Await(fixture.Dump({0})) == Outcomes{kOk});
}

TEST_CASE("a stale handle is a miss and a read error keeps the file") {
  StoreFixture fixture;
  Await(fixture.Dump({0}));
  fixture.faults->Inject("read", {.error = ESTALE});
  REQUIRE(Await(fixture.Load({0})) == Outcomes{kMissing});
  fixture.faults->Inject("read", {.error = EIO});
  REQUIRE(Await(fixture.Load({0})) == Outcomes{kFailed});
  REQUIRE(fixture.target.Untouched(0));
  REQUIRE(fixture.Files().size() == 1);
}

TEST_CASE("a read-only mount serves hits") {
  StoreFixture fixture;
  Await(fixture.Dump({0}));
  for (const char* operation : {"write", "mkdir", "rename", "unlink", "chmod"}) {
    fixture.faults->Inject(operation, {.error = EROFS});
  }
  REQUIRE(Await(fixture.Dump({1})) == Outcomes{kFailed});
  REQUIRE(Await(fixture.Lookup({0})) == Outcomes{kOk});
  REQUIRE(Await(fixture.Load({0})) == Outcomes{kOk});
}

TEST_CASE("rejected direct I/O falls back with one notice") {
  StoreFixture fixture;
  fixture.faults->Inject("direct", {.error = EINVAL});
  REQUIRE(Await(fixture.Dump(Range(10))) == Outcomes(10, kOk));
  REQUIRE(fixture.Files().size() == 10);
  REQUIRE(fixture.store->TakeNotices().size() == 1);
  fixture.Reopen();
  REQUIRE(Await(fixture.Load(Range(10))) == Outcomes(10, kOk));
  REQUIRE(fixture.store->TakeNotices().size() == 1);
  REQUIRE(fixture.store->TakeNotices().size() == 0);
}

TEST_CASE("two writers of one block leave one whole file") {
  StoreFixture fixture;
  Store other(NewPosixStage(fixture.options, fixture.faults));
  fixture.faults->Inject("rename", {.hang = true});
  const auto first = fixture.Dump({0});
  const auto second = other.Dump(fixture.TransferOf(fixture.source, {0}), 60s);
  REQUIRE_EVENTUALLY(fixture.faults->Calls("rename") == 2);
  REQUIRE(Await(fixture.Lookup({0})) == Outcomes{kMissing});
  fixture.faults->Heal();
  REQUIRE(Await(first) == Outcomes{kOk});
  REQUIRE(Await(second) == Outcomes{kOk});
  REQUIRE(fixture.Files().size() == 1);
  REQUIRE(Await(fixture.Load({0})) == Outcomes{kOk});
  REQUIRE(fixture.target.Holds(0, 0));
}

TEST_CASE("a read that returns late touches no slot") {
  StoreFixture fixture([](PosixOptions& options) { options.transfer_threads = 1; });
  Await(fixture.Dump({0, 1}));
  fixture.faults->Inject("read", {.hang = true});
  REQUIRE(Await(fixture.Load({0}, 200ms)) == Outcomes{kExpired});
  fixture.faults->Heal();
  REQUIRE(Await(fixture.Load({1})) == Outcomes{kOk});  // This load queues behind the late read.
  REQUIRE(fixture.target.Untouched(0));
}

TEST_CASE("a dump releases memory before it is written") {
  StoreFixture fixture;
  fixture.faults->Inject("write", {.hang = true});
  const auto task = fixture.Dump(Range(8));
  REQUIRE_EVENTUALLY(task->Released());
  REQUIRE_FALSE(task->Done());
  for (size_t slot : Range(8)) fixture.source.Fill(slot, 99);
  fixture.faults->Heal();
  REQUIRE(Await(task) == Outcomes(8, kOk));
  REQUIRE(Await(fixture.Load(Range(8))) == Outcomes(8, kOk));
  for (size_t block : Range(8)) {
    CAPTURE(block);
    REQUIRE(fixture.target.Holds(block, block));
  }
}

TEST_CASE("stuck writes hold only the budget and do not starve loads") {
  StoreFixture fixture([](PosixOptions& options) {
    options.buffer_bytes = 2 * 3 * 24576;  // Three files for reads, and three for writes.
    options.transfer_threads = 16;
  });
  Await(fixture.Dump({63}));
  fixture.faults->Inject("write", {.hang = true});
  const auto task = fixture.Dump(Range(20));
  REQUIRE_EVENTUALLY(fixture.faults->Calls("write") == 1 + 3);
  REQUIRE(Await(fixture.Load({63})) == Outcomes{kOk});
  REQUIRE_FALSE(task->Wait(Clock::now() + 100ms));
  REQUIRE_FALSE(task->Released());
  REQUIRE(fixture.faults->Calls("write") == 1 + 3);
  task->Cancel();
  REQUIRE(task->Done());
}

TEST_CASE("a long lookup lets a short one pass") {
  StoreFixture fixture([](PosixOptions& options) { options.lookup_threads = 1; });
  fixture.faults->Inject("stat", {.hang = true});
  const auto first = fixture.Lookup(Range(100'000)), second = fixture.Lookup({0});
  fixture.faults->Inject("stat", {.delay = 1ms});
  REQUIRE(second->Wait(Clock::now() + 30s));
  REQUIRE_FALSE(first->Done());
}

TEST_CASE("a full queue drops the deepest blocks") {
  StoreFixture fixture([](PosixOptions& options) { options.max_queued_blocks = 4; });
  fixture.faults->Inject("open", {.hang = true});
  const Outcomes outcomes = fixture.Load(Range(20))->Outcomes();
  REQUIRE(outcomes[3] == kPending);
  REQUIRE(outcomes[8] == kDropped);
  REQUIRE(outcomes[19] == kDropped);
}

TEST_CASE("a stuck mount drops work at once and comes back by itself") {
  StoreFixture fixture([](PosixOptions& options) { options.health.probe_interval = 5ms; });
  fixture.faults->Inject("*", {.hang = true});
  REQUIRE_EVENTUALLY(fixture.State() == Health::State::kStalled);
  for (const auto& task : {fixture.Lookup({0}), fixture.Load({0}), fixture.Dump({0})}) {
    REQUIRE(task->Outcomes() == Outcomes{kDropped});
  }
  fixture.faults->Heal();
  REQUIRE_EVENTUALLY(Await(fixture.Dump({0})) == Outcomes{kOk});
}

TEST_CASE("closing does not wait for a stuck mount") {
  StoreFixture fixture;
  Await(fixture.Dump({0}));
  fixture.faults->Inject("*", {.hang = true});
  const auto load = fixture.Load({0}, 24h), dump = fixture.Dump({1}, 24h);
  fixture.store->Close(20ms);
  REQUIRE(load->Outcomes() == Outcomes{kCancelled});
  REQUIRE(dump->Outcomes() == Outcomes{kCancelled});
}

TEST_CASE("a vanished root is reported and not recreated") {
  StoreFixture fixture([](PosixOptions& options) { options.health.probe_interval = 5ms; });
  fs::remove(fixture.root);
  REQUIRE_EVENTUALLY(fixture.State() != Health::State::kOk);
  REQUIRE(Await(fixture.Dump({0})) != Outcomes{kOk});
  REQUIRE_FALSE(fs::exists(fixture.root));
}

TEST_CASE("only abandoned temporary files are collected") {
  StoreFixture fixture;
  std::function<std::shared_ptr<Task>()> dump;
  SUBCASE("in format 1") {
    dump = [&] { return fixture.Dump({0}); };
  }
  SUBCASE("in format 2") {
    dump = [&] { return DumpChunks(fixture, {kWhole}); };
  }
  Await(dump());
  const fs::path block = fixture.Files()[0], directory = block.parent_path();
  fs::remove(block);
  const std::string old = ".tmp-" + std::string(32, '0'), fresh = ".tmp-" + std::string(32, '1');
  for (const char* name : {old.c_str(), fresh.c_str(), ".tmp-notes"})
    std::ofstream(directory / name) << 1;
  for (const char* name : {old.c_str(), ".tmp-notes"}) {
    fs::last_write_time(directory / name, fs::file_time_type::clock::now() - 2h);
  }
  fixture.Reopen();
  Await(dump());
  REQUIRE_FALSE(fs::exists(directory / old));
  REQUIRE(fs::exists(directory / fresh));
  REQUIRE(fs::exists(directory / ".tmp-notes"));
}

TEST_CASE("files belong to owner and group whatever the umask") {
  for (mode_t mask : {0, 022, 077}) {
    CAPTURE(mask);
    StoreFixture fixture;
    const mode_t before = umask(mask);
    Await(fixture.Dump({0}));
    umask(before);
    REQUIRE(fixture.Files().size() == 1);
    for (const auto& entry : fs::recursive_directory_iterator(fixture.root)) {
      REQUIRE(entry.status().permissions() == fs::perms(entry.is_directory() ? 02770 : 0660));
    }
  }
}

}  // namespace ucm::testing
