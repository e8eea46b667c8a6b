#include <latch>

#include "rig.h"

namespace ucm::testing {

TEST(ATaskIsNotDoneWhileACopyRuns) {
  Task task(1, 60s);
  std::latch entered(1), proceed(1);
  std::jthread copier([&] {
    task.Copy(0, [&] {
      entered.count_down();
      proceed.wait();
      return Status{};
    });
  });
  entered.wait();
  task.Cancel();
  const bool gave_memory_back = task.Wait(Clock::now() + 10ms) || task.Done() || task.Released();
  proceed.count_down();
  CHECK(!gave_memory_back);
  CHECK(task.Wait() && task.Released());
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
  CHECK(!task.Copy(0, [] { return Status{}; }));
  CHECK(task.Done() && task.Outcomes() == Outcomes{kExpired});
}

}  // namespace ucm::testing
