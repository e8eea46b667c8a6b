// A queue whose threads take many items at a time, for remote calls that cost a round trip each.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "core/thread_pool.h"

namespace ucm {

// No item is delayed to fill a batch: a batch is whatever was queued while the threads were busy.
// Thread-safe.
template <typename Item>
class Batcher {
 public:
  // A batch holds at most `max_bytes`, unless it is a single larger item.
  Batcher(std::string name, size_t threads, size_t max_queued, size_t max_bytes)
      : max_bytes_(max_bytes), threads_(std::move(name), threads, max_queued) {}

  // Queues the item, or returns false as ThreadPool::Submit() does. The item may be passed to the
  // `serve` of another call, as part of its batch. `serve` must keep this Batcher alive.
  [[nodiscard]] bool Submit(Item item, size_t bytes, std::function<void(std::vector<Item>)> serve,
                            size_t weight = 1) {
    std::lock_guard lock(mutex_);
    auto job = [this, serve = std::move(serve)] {
      if (std::vector<Item> batch = Take(); !batch.empty()) serve(std::move(batch));
    };
    const bool queued = threads_.Submit(std::move(job), weight);
    if (queued) items_.emplace_back(std::move(item), bytes);
    return queued;
  }

  void Stop() {
    threads_.Stop();
    std::lock_guard lock(mutex_);
    items_.clear();
  }

 private:
  static constexpr size_t kMaxItems = 256;

  std::vector<Item> Take() {
    std::lock_guard lock(mutex_);
    std::vector<Item> batch;
    for (size_t bytes = 0; !items_.empty() && batch.size() < kMaxItems; items_.pop_front()) {
      if ((bytes += items_.front().second) > max_bytes_ && !batch.empty()) break;
      batch.push_back(std::move(items_.front().first));
    }
    return batch;
  }

  const size_t max_bytes_;
  std::mutex mutex_;

  // Guarded by mutex_:
  std::deque<std::pair<Item, size_t>> items_;

  ThreadPool threads_;
};

}  // namespace ucm
