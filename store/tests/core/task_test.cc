#include "store_fixture.h"

namespace ucm::testing {

TEST(ATaskIsNotDoneWhileACopyRuns) {
  Task task(1, 60s);
  CHECK(task.BeginCopy(0));
  task.Cancel();
  CHECK(!task.Wait(Clock::now() + 10ms) && !task.Done() && !task.Released());
  task.EndCopy(0, {});
  CHECK(task.Wait() && task.Released());
}

TEST(AStalledCopyEndsItsTaskButKeepsItsSlot) {
  Task task(2, 60s);
  task.Settle(0, kOk);
  CHECK(task.BeginCopy(1));
  task.StallCopy(1, {kFailed, "late"});
  CHECK(task.Done() && !task.Released() && task.Stalled() == std::vector<size_t>{1});
  task.EndCopy(1, {});
  CHECK(task.Released() && task.Stalled().empty() && task.Outcomes() == Outcomes{kOk, kFailed});
}

TEST(AnOutcomeIsSetOnce) {
  Task task(2, 60s);
  task.Settle(0, kOk);
  task.Cancel();
  task.Settle(1, kOk);
  CHECK(task.Outcomes() == Outcomes{kOk, kCancelled});
}

TEST(AnExpiredBlockIsNotCopied) {
  Task task(1, 0s);
  CHECK(!task.BeginCopy(0));
  CHECK(task.Done() && task.Outcomes() == Outcomes{kExpired});
}

}  // namespace ucm::testing
