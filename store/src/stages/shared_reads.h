// Coalesces concurrent loads of the same block into one read of storage.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "stages/batch.h"

namespace ucm {

// The reads that are in flight, each with the blocks that wait for it. Thread-safe.
class SharedReads {
 public:
  // The block's address, its shape and size, and the range of parts.
  using Key = std::tuple<Address, uint32_t, size_t, size_t, size_t>;

  static Key KeyOf(const Block& block, PartRange parts) {
    return {block.address(), block.memory().shape(), block.memory().block_size(), parts.first,
            parts.end};
  }

  // Adds `block` as a waiter. For the first waiter it calls `start`, which must queue the read and
  // return whether it could. Returns false if it could not.
  template <typename Start>
  bool Join(const Key& key, const Block& block, Start start) {
    std::lock_guard lock(mutex_);
    const auto [read, is_new] = reads_.try_emplace(key);
    if (is_new && !start()) {
      reads_.erase(read);
      return false;
    }
    // Settled waiters are pruned, so that a read which never returns does not collect them without
    // bound.
    std::vector<Block>& waiters = read->second;
    if (waiters.size() == waiters.capacity()) {
      std::erase_if(waiters, [](const Block& waiter) { return !waiter.Pending(); });
    }
    waiters.push_back(block);
    return true;
  }

  // The two methods below are for the thread that reads. A read ends either when StillWanted()
  // returns false, or with Finish().

  // Returns whether any waiter is still pending. If none is, the read is removed under the same
  // lock, so that no new waiter can join a read that has been given up.
  bool StillWanted(const Key& key) {
    std::lock_guard lock(mutex_);
    if (std::ranges::any_of(reads_.at(key), &Block::Pending)) return true;
    reads_.erase(key);
    return false;
  }

  // Removes the read, and returns its waiters.
  std::vector<Block> Finish(const Key& key) {
    std::lock_guard lock(mutex_);
    return std::move(reads_.extract(key).mapped());
  }

 private:
  std::mutex mutex_;

  // Guarded by mutex_:
  std::map<Key, std::vector<Block>> reads_;
};

}  // namespace ucm
