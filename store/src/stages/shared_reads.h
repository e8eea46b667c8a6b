// Coalesces concurrent loads of the same chunk into one read of storage.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "stages/batch.h"

namespace ucm {

// The reads that are in flight, each with the chunks that wait for it. Thread-safe.
class SharedReads {
 public:
  // The chunk's address, the blocks that are wanted, their shape and size, and the range of parts.
  using Key = std::tuple<Address, Extent, uint32_t, size_t, size_t, size_t>;

  static Key KeyOf(const Chunk& chunk, PartRange parts) {
    return {chunk.address(), chunk.extent(), chunk.memory().shape(), chunk.memory().block_size(),
            parts.first,     parts.end};
  }

  // Adds `chunk` as a waiter. For the first waiter it calls `start`, which must queue the read and
  // return whether it could. Returns false if it could not.
  template <typename Start>
  bool Join(const Key& key, const Chunk& chunk, Start start) {
    std::lock_guard lock(mutex_);
    const auto [read, is_new] = reads_.try_emplace(key);
    if (is_new && !start()) {
      reads_.erase(read);
      return false;
    }
    // Settled waiters are pruned, so that a read which never returns does not collect them without
    // bound.
    std::vector<Chunk>& waiters = read->second;
    if (waiters.size() == waiters.capacity()) {
      std::erase_if(waiters, [](const Chunk& waiter) { return !waiter.Pending(); });
    }
    waiters.push_back(chunk);
    return true;
  }

  // The two methods below are for the thread that reads. A read ends either when StillWanted()
  // returns false, or with Finish().

  // Returns whether any waiter is still pending. If none is, the read is removed under the same
  // lock, so that no new waiter can join a read that has been given up.
  bool StillWanted(const Key& key) {
    std::lock_guard lock(mutex_);
    if (std::ranges::any_of(reads_.at(key), &Chunk::Pending)) return true;
    reads_.erase(key);
    return false;
  }

  // Removes the read, and returns its waiters.
  std::vector<Chunk> Finish(const Key& key) {
    std::lock_guard lock(mutex_);
    return std::move(reads_.extract(key).mapped());
  }

 private:
  std::mutex mutex_;

  // Guarded by mutex_:
  std::map<Key, std::vector<Chunk>> reads_;
};

}  // namespace ucm
