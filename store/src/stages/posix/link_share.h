// Keeps a backlog of writes from taking half of a link that they share with reads.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "stages/batch.h"

namespace ucm {

// A link serves the calls in flight about equally. Requests wait for reads, and only a handoff
// waits for a write. So while any read runs, only one write does. Once writes are overdue, a
// quarter of the write threads run, so that saves are not lost. Thread-safe.
class LinkShare {
  struct EndTurn {
    size_t LinkShare::* running;
    void operator()(LinkShare* link) const {
      std::lock_guard lock(link->mutex_);
      --(link->*running);
      link->WakeNextWrite();
    }
  };

 public:
  // A call counts as running until this is destroyed.
  using Turn = std::unique_ptr<LinkShare, EndTurn>;

  // Writes are overdue once some have been waiting for `patience` without a break.
  explicit LinkShare(size_t threads, Clock::duration patience = std::chrono::seconds(1))
      : max_writes_if_overdue_(std::max<size_t>(threads / 4, 1)), patience_(patience) {}

  [[nodiscard]] Turn Read() {
    std::lock_guard lock(mutex_);
    ++reads_;
    return Turn(this, {&LinkShare::reads_});
  }

  // Writes get their turns in the order in which they ask, so that a chain's head goes first.
  // Returns null once `wanted` is false.
  [[nodiscard]] Turn Write(const std::function<bool()>& wanted) {
    std::unique_lock lock(mutex_);
    if (waiting_.empty()) waiting_since_ = Clock::now();
    const auto place = waiting_.emplace(waiting_.end());
    const auto may_run = [&] { return place == waiting_.begin() && HasRoomForWrite(); };
    while (!may_run() && wanted()) place->wait_for(lock, kRecheck);
    const bool runs = may_run();
    writes_ += runs;
    waiting_.erase(place);
    WakeNextWrite();
    return Turn(runs ? this : nullptr, {&LinkShare::writes_});
  }

 private:
  bool HasRoomForWrite() const {
    if (reads_ == 0 || writes_ == 0) return true;
    return writes_ < max_writes_if_overdue_ && Clock::now() - waiting_since_ >= patience_;
  }

  void WakeNextWrite() {
    if (!waiting_.empty() && HasRoomForWrite()) waiting_.front().notify_one();
  }

  const size_t max_writes_if_overdue_;
  const Clock::duration patience_;
  std::mutex mutex_;

  // Guarded by mutex_:
  size_t reads_ = 0, writes_ = 0;
  Clock::time_point waiting_since_;
  std::list<std::condition_variable> waiting_;
};

}  // namespace ucm
