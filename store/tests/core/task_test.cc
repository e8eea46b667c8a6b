// When a Task is done, and when it releases the caller's slots.
#include "store_fixture.h"

namespace ucm::testing {

TEST_CASE("a task is not done while a copy runs") {
  Task task(1, 60s);
  REQUIRE(task.BeginCopy({0, 1}));
  task.Cancel();
  REQUIRE_FALSE(task.Wait(Clock::now() + 10ms));
  REQUIRE_FALSE(task.Done());
  REQUIRE_FALSE(task.Released());
  task.EndCopy({0, 1}, {});
  REQUIRE(task.Wait());
  REQUIRE(task.Released());
}

TEST_CASE("a stalled copy ends its task but keeps its slot") {
  Task task(2, 60s);
  task.Settle(0, kOk);
  REQUIRE(task.BeginCopy({1, 1}));
  task.StallCopy({1, 1}, {kFailed, "late"});
  REQUIRE(task.Done());
  REQUIRE_FALSE(task.Released());
  REQUIRE(task.Stalled() == std::vector<size_t>{1});
  task.EndStalledCopy({1, 1});
  REQUIRE(task.Released());
  REQUIRE(task.Stalled().size() == 0);
  REQUIRE(task.Outcomes() == Outcomes{kOk, kFailed});
}

TEST_CASE("a chunk's slots are held until every one of its copies has ended") {
  Task task(3, 60s);
  const Extent chunk{1, 2};
  task.Settle(0, kOk);
  REQUIRE(task.BeginCopy(chunk));
  task.EndCopy(chunk, {});
  REQUIRE_FALSE(task.Released());
  for (int copy = 0; copy < 2; ++copy) REQUIRE(task.BeginCopy(chunk));
  for (int copy = 0; copy < 2; ++copy) task.StallCopy(chunk, {kFailed, "late"});
  REQUIRE(task.Done());
  task.EndStalledCopy(chunk);
  REQUIRE(task.Stalled() == std::vector<size_t>{1, 2});
  REQUIRE_FALSE(task.Released());
  task.EndStalledCopy(chunk);
  REQUIRE(task.Released());
}

TEST_CASE("an outcome is set once") {
  Task task(2, 60s);
  task.Settle(0, kOk);
  task.Cancel();
  task.Settle(1, kOk);
  REQUIRE(task.Outcomes() == Outcomes{kOk, kCancelled});
}

TEST_CASE("an expired block is not copied") {
  Task task(1, 0s);
  REQUIRE_FALSE(task.BeginCopy({0, 1}));
  REQUIRE(task.Done());
  REQUIRE(task.Outcomes() == Outcomes{kExpired});
}

}  // namespace ucm::testing
