// How the Posix stage streams a chunk's file, and what it does if a fault comes between two slices.
#include <cerrno>
#include <fstream>

#include "stages/chunk_transfers.h"

namespace ucm::testing {
namespace {

namespace fs = std::filesystem;

std::shared_ptr<Task> LoadWithActionMidway(StoreFixture& fixture, std::function<void()> action) {
  Transfer transfer = ChunksOf(fixture, fixture.target, {kWhole});
  transfer.after = std::make_shared<BeforeSecondCopy>(std::move(action));
  return fixture.store->Load(transfer, 60s);
}

// The action runs once the first slice is in the temporary file.
std::shared_ptr<Task> DumpWithActionMidway(StoreFixture& fixture, std::function<void()> action) {
  return DumpChunks(fixture, {kWhole}, std::make_shared<BeforeSecondCopy>([&fixture, action] {
                      Eventually([&] {
                        const auto files = fixture.Files();
                        return files.size() == 1 && fs::file_size(files[0]) > 0;
                      });
                      action();
                    }));
}

}  // namespace

TEST_CASE("a chunk takes a call for each slice, and one more to write its header") {
  StoreFixture fixture;
  Await(DumpChunks(fixture, {kWhole}));
  REQUIRE(fixture.faults->Calls("write") == 3 + 1);
  LoadChunks(fixture, {kWhole});
  REQUIRE(fixture.faults->Calls("read") == 3);
  LoadChunks(fixture, {kWhole}, {1, 2});
  REQUIRE(fixture.faults->Calls("read") == 3 + 2);
}

TEST_CASE("damage in a later slice fails the chunk, and none of its bytes reach a slot") {
  const std::function<void(const fs::path&)> damages[] = {
      [](auto& path) { std::fstream(path).seekp(-9000, std::ios::end).put('x').put('y'); },
      [](auto& path) { std::fstream(path).seekp(-1, std::ios::end).put('x'); },
      [](auto& path) { fs::resize_file(path, fs::file_size(path) - 5001); },
      [](auto& path) { fs::resize_file(path, fs::file_size(path) + 1); },
  };
  for (const bool compress : {false, true}) {
    for (size_t kind = 0; kind < std::size(damages); ++kind) {
      CAPTURE(compress);
      CAPTURE(kind);
      StoreFixture fixture([&](PosixOptions& options) { options.compress = compress; });
      Await(DumpChunks(fixture, {kWhole}));
      damages[kind](fixture.Files()[0]);
      REQUIRE(LoadChunks(fixture, {kWhole}, {0, 2}) == Outcomes(16, kOk));
      REQUIRE(Await(LoadWithActionMidway(fixture, [] {})) == Outcomes(16, kDamaged));
      for (size_t slot : Range(16)) REQUIRE(fixture.target.Holds(slot, slot, {0, 2}));
      REQUIRE(fixture.store->counters().at("posix")->damaged_blocks == 16);
      REQUIRE(fixture.Files().size() == 0);
    }
  }
}

TEST_CASE("a read error between slices keeps the file, and a stale handle is a miss") {
  for (const auto& [error, outcome] : {std::pair(EIO, kFailed), {ESTALE, kMissing}}) {
    StoreFixture fixture;
    Await(DumpChunks(fixture, {kWhole}));
    const auto fail = [&, error = error] { fixture.faults->Inject("read", {.error = error}); };
    REQUIRE(Await(LoadWithActionMidway(fixture, fail)) == Outcomes(16, outcome));
    REQUIRE(fixture.target.Holds(3, 3, {0, 2}));
    REQUIRE(fixture.Files().size() == 1);
    REQUIRE((fixture.State() == Health::State::kFailing) == (error == EIO));
  }
}

TEST_CASE("a slice that is read after its load has ended touches no slot") {
  StoreFixture fixture([](PosixOptions& options) { options.transfer_threads = 1; });
  Await(DumpChunks(fixture, {kWhole, {16, 1}}));
  const auto task =
      LoadWithActionMidway(fixture, [&] { fixture.faults->Inject("read", {.hang = true}); });
  REQUIRE_EVENTUALLY(fixture.faults->Calls("read") == 3);
  task->Cancel();
  REQUIRE(task->Released());
  fixture.faults->Heal();
  REQUIRE(LoadChunks(fixture, {{16, 1}}) == Outcomes{kOk});  // This queues behind the late read.
  for (size_t slot : Range(16)) REQUIRE(fixture.target.Holds(slot, slot, {0, 2}));
}

TEST_CASE("a write that fails between slices leaves nothing") {
  for (const std::string operation : {"write", "close", "rename"}) {
    CAPTURE(operation);
    StoreFixture fixture;
    const auto fail = [&] { fixture.faults->Inject(operation, {.error = ENOSPC}); };
    REQUIRE(Await(DumpWithActionMidway(fixture, fail)) == Outcomes(16, kFailed));
    REQUIRE(fixture.Files().size() == 0);
    REQUIRE(fixture.State() == Health::State::kFailing);
  }
}

TEST_CASE("a failed rename of a fuller chunk is not mistaken for a success") {
  StoreFixture fixture;
  Await(DumpChunks(fixture, {{10, 6}}));
  fixture.faults->Inject("rename", {.error = EIO});
  REQUIRE(Await(DumpChunks(fixture, {kWhole})) == Outcomes(16, kFailed));
  REQUIRE(fixture.Files().size() == 1);
}

TEST_CASE("direct I/O that is refused between slices goes on buffered") {
  StoreFixture fixture;
  const auto refuse = [&] { fixture.faults->Inject("direct", {.error = EINVAL}); };
  REQUIRE(Await(DumpWithActionMidway(fixture, refuse)) == Outcomes(16, kOk));
  REQUIRE(fixture.store->TakeNotices().size() == 1);
  fixture.faults->Heal();
  fixture.Reopen();
  REQUIRE(Await(LoadWithActionMidway(fixture, refuse)) == Outcomes(16, kOk));
  REQUIRE(fixture.store->TakeNotices().size() == 1);
  for (size_t slot : Range(16)) REQUIRE(fixture.target.Holds(slot, slot));
}

TEST_CASE("a file that is abandoned between slices is removed, and the caller does not wait") {
  for (const bool by_closing : {false, true}) {
    CAPTURE(by_closing);
    StoreFixture fixture;
    std::atomic<bool> midway = false, ended = false;
    const auto task = DumpWithActionMidway(fixture, [&] {
      midway = true;
      Eventually([&] { return ended.load(); });
    });
    REQUIRE_EVENTUALLY(midway.load());
    REQUIRE_FALSE(task->Released());
    fixture.faults->Inject("unlink", {.hang = true});
    by_closing ? fixture.store->Close(0s) : task->Cancel();
    REQUIRE(task->Released());
    ended = true;
    REQUIRE_EVENTUALLY(fixture.faults->Calls("unlink") == 1);
    fixture.faults->Heal();
    REQUIRE_EVENTUALLY(fixture.Files().empty());
  }
}

TEST_CASE("a dump of chunks releases its slots before they are written, as far as buffers allow") {
  StoreFixture fixture;
  fixture.faults->Inject("write", {.hang = true});
  const auto fits = DumpChunks(fixture, {kWhole});
  REQUIRE_EVENTUALLY(fits->Released());
  for (size_t slot : Range(16)) fixture.source.Fill(slot, 99);
  const auto exceeds = DumpChunks(fixture, {{16, 16}, {32, 16}});
  REQUIRE_FALSE(exceeds->Wait(Clock::now() + 100ms));
  REQUIRE_FALSE(exceeds->Released());
  fixture.faults->Heal();
  REQUIRE(Await(fits) == Outcomes(16, kOk));
  REQUIRE(Await(exceeds) == Outcomes(32, kOk));
  REQUIRE(LoadChunks(fixture, {kWhole, {16, 16}, {32, 16}}) == Outcomes(48, kOk));
}

TEST_CASE("a dump replaces a chunk whose header is damaged") {
  StoreFixture fixture;
  Await(DumpChunks(fixture, {kWhole}));
  std::fstream(fixture.Files()[0]).seekp(90).put('x');
  REQUIRE(Await(DumpChunks(fixture, {kWhole})) == Outcomes(16, kOk));
  REQUIRE(LoadChunks(fixture, {kWhole}) == Outcomes(16, kOk));
}

TEST_CASE("the queue's limit counts the blocks of its chunks") {
  StoreFixture fixture([](PosixOptions& options) {
    options.max_queued_blocks = 16;
    options.transfer_threads = 1;
  });
  fixture.faults->Inject("open", {.hang = true});
  const Transfer chain = ChunksOf(fixture, fixture.target, {kWhole, {16, 16}, {32, 16}});
  const Outcomes outcomes = fixture.store->Load(chain, 60s)->Outcomes();
  REQUIRE(outcomes[15] == kPending);
  REQUIRE(outcomes[32] == kDropped);
}

}  // namespace ucm::testing
