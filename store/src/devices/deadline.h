// Puts a deadline on driver calls, which have none of their own.
#pragma once

#include <future>
#include <stdexcept>
#include <string>
#include <thread>

#include "ucm/task.h"

namespace ucm {

inline std::string InMilliseconds(Clock::duration time) {
  return std::to_string(std::chrono::ceil<std::chrono::milliseconds>(time).count()) + " ms";
}

// Runs `work` on a new thread, and returns its result or rethrows its exception. After `timeout`,
// this detaches the thread and throws std::runtime_error, so `work` must own everything that it
// uses.
template <typename Work>
auto WithDeadline(Clock::duration timeout, Work work) {
  std::packaged_task<decltype(work())()> task(std::move(work));
  auto result = task.get_future();
  std::thread thread(std::move(task));
  if (result.wait_for(timeout) == std::future_status::timeout) {
    thread.detach();
    throw std::runtime_error("the driver did not answer within " + InMilliseconds(timeout));
  }
  thread.join();
  return result.get();
}

}  // namespace ucm
