// Writes leave most of the link to reads, and have all of it otherwise.
#include "stages/posix/link_share.h"

#include <thread>

#include "store_fixture.h"

namespace ucm::testing {
namespace {

// Returns whether the operation's calls reach that number, which they must not pass.
bool SettlesAt(FaultyFileSystem& faults, const std::string& operation, size_t calls) {
  const auto deadline = Clock::now() + 30s;
  while (faults.Calls(operation) < calls && Clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
  std::this_thread::sleep_for(50ms);
  return faults.Calls(operation) == calls;
}

// Returns how many of 16 writes get a turn at once.
size_t WritesAtOnce(LinkShare& link) {
  std::vector<LinkShare::Turn> turns;
  while (turns.size() < 16) {
    LinkShare::Turn turn = link.Write([] { return false; });
    if (!turn) break;
    turns.push_back(std::move(turn));
  }
  return turns.size();
}

TEST_CASE("one write runs beside a read, and all of them otherwise") {
  LinkShare link(16, 1h);
  LinkShare::Turn read = link.Read();
  CHECK(WritesAtOnce(link) == 1);
  read.reset();
  CHECK(WritesAtOnce(link) == 16);
}

TEST_CASE("a quarter of the writes run beside a read once they are overdue") {
  LinkShare link(16, 20ms);
  const LinkShare::Turn read = link.Read();
  std::atomic<size_t> running = 0;
  std::vector<std::jthread> writers;
  while (writers.size() < 16) {
    writers.emplace_back([&](std::stop_token stop) {
      const LinkShare::Turn turn = link.Write([&] { return !stop.stop_requested(); });
      running += turn != nullptr;
      while (!stop.stop_requested()) std::this_thread::sleep_for(1ms);
    });
  }
  REQUIRE_EVENTUALLY(running == 4);
  std::this_thread::sleep_for(50ms);
  CHECK(running == 4);
  for (std::jthread& writer : writers) writer.request_stop();
}

TEST_CASE_FIXTURE(StoreFixture, "the Posix stage holds writes back while it reads") {
  Await(Dump({0}));
  const size_t writes = faults->Calls("write"), reads = faults->Calls("read");
  faults->Inject("read", {.hang = true});
  faults->Inject("write", {.hang = true});
  const auto load = Load({0});
  REQUIRE(SettlesAt(*faults, "read", reads + 1));
  const auto dump = Dump({1, 2, 3, 4});
  CHECK(SettlesAt(*faults, "write", writes + 1));

  SUBCASE("and the others follow when it ends") {
    faults->Inject("read", {});
    CHECK(SettlesAt(*faults, "write", writes + 4));
  }
  SUBCASE("and a read that hangs does not stop them") { faults->Inject("write", {}); }
  faults->Inject("write", {});
  CHECK(Await(dump) == Outcomes(4, kOk));
}

}  // namespace
}  // namespace ucm::testing
