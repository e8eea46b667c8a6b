// Coalesces concurrent loads of the same block into one read of storage.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "stages/batch.h"

namespace ucm {

// Lets loads of one block that overlap in time share a single read. Thread-safe.
class SharedReads {
 public:
  using Key = std::tuple<Address, uint32_t, size_t, size_t, size_t>;

  static Key KeyOf(const Block& block, PartRange parts) {
    return {block.address(), block.memory().shape(), block.memory().block_size(), parts.first,
            parts.end};
  }

  // Adds a waiter. If it is the first, `start` has to queue the read, and say whether it did.
  template <typename Start>
  bool Join(const Key& key, const Block& block, Start start) {
    std::lock_guard lock(mutex_);
    const auto [read, is_new] = reads_.try_emplace(key);
    if (is_new && !start()) {
      reads_.erase(read);
      return false;
    }
    // A read that never returns must not collect waiters for ever.
    std::vector<Block>& waiters = read->second;
    if (waiters.size() == waiters.capacity()) {
      std::erase_if(waiters, [](const Block& waiter) { return !waiter.Pending(); });
    }
    waiters.push_back(block);
    return true;
  }

  // The rest is for the read, which ends when StillWanted() says no, or else with Finish().

  // Giving up and leaving the table are one step, so that no new waiter is stranded.
  bool StillWanted(const Key& key) {
    std::lock_guard lock(mutex_);
    if (std::ranges::any_of(reads_.at(key), &Block::Pending)) return true;
    reads_.erase(key);
    return false;
  }

  std::vector<Block> Finish(const Key& key) {
    std::lock_guard lock(mutex_);
    return std::move(reads_.extract(key).mapped());
  }

 private:
  std::mutex mutex_;
  std::map<Key, std::vector<Block>> reads_;
};

}  // namespace ucm
