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

// A link serves the calls in flight about equally. A request waits for a read and nobody waits for
// a write, so while any read runs, only one write does. Reads that go on for long must not cost the
// saves, so a quarter of the write threads run from then on. Thread-safe.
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

  // `long_reading` is how long reads can run without a pause before they give way to more writes.
  explicit LinkShare(size_t threads, Clock::duration long_reading = std::chrono::seconds(1))
      : writes_beside_long_reading_(std::max<size_t>(threads / 4, 1)),
        long_reading_(long_reading) {}

  [[nodiscard]] Turn Read() {
    std::lock_guard lock(mutex_);
    if (reads_++ == 0) reading_since_ = Clock::now();
    return Turn(this, {&LinkShare::reads_});
  }

  // Writes get their turns in the order in which they ask, so that a chain's head goes first.
  // Returns null once `wanted` is false.
  [[nodiscard]] Turn Write(const std::function<bool()>& wanted) {
    std::unique_lock lock(mutex_);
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
    return writes_ < writes_beside_long_reading_ && Clock::now() - reading_since_ >= long_reading_;
  }

  void WakeNextWrite() {
    if (!waiting_.empty() && HasRoomForWrite()) waiting_.front().notify_one();
  }

  const size_t writes_beside_long_reading_;
  const Clock::duration long_reading_;
  std::mutex mutex_;

  // Guarded by mutex_:
  size_t reads_ = 0, writes_ = 0;
  Clock::time_point reading_since_;
  std::list<std::condition_variable> waiting_;
};

}  // namespace ucm
