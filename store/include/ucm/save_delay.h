// The reason why a stage is holding saves up, for the message of a save that then expires.
#pragma once

#include <mutex>
#include <string>

#include "ucm/task.h"

namespace ucm {

// Thread-safe. No method calls out while it holds the lock, so a task may call in with its own.
class SaveDelay {
 public:
  // Gives `cause` as the reason from now on, for at least the time `lasts`.
  void Explain(std::string cause, Clock::duration lasts) {
    std::lock_guard lock(mutex_);
    cause_ = std::move(cause);
    until_ = std::max(until_, Clock::now() + lasts);
  }

  void Clear() {
    std::lock_guard lock(mutex_);
    until_ = {};
  }

  // Returns the reason, or "" if there is none now.
  std::string Cause() const {
    std::lock_guard lock(mutex_);
    return Clock::now() < until_ ? cause_ : "";
  }

 private:
  mutable std::mutex mutex_;

  // Guarded by mutex_:
  std::string cause_;
  Clock::time_point until_;
};

}  // namespace ucm
