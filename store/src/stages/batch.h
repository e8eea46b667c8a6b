// A load or dump as stages work through it: one block at a time.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <span>
#include <string_view>
#include <tuple>

#include "ucm/stage.h"

namespace ucm {

inline constexpr std::string_view kQueueFull = "the store's queue is full";

struct Batch {
  Batch(std::shared_ptr<Task> t, Transfer x) : task(std::move(t)), transfer(std::move(x)) {}

  const std::shared_ptr<Task> task;
  const Transfer transfer;
};

struct Block {
  std::shared_ptr<const Batch> batch;
  size_t index;

  const Transfer& transfer() const { return batch->transfer; }
  const Memory& memory() const { return *transfer().memory; }
  Address address() const { return {transfer().hashes[index], transfer().partition}; }
  Use use() const { return transfer().use.Of(index); }
  bool Pending() const { return batch->task->Pending(index); }
  void Settle(const Status& status) const {
    batch->task->Settle(index, status.outcome, status.error);
  }
};

// Offers each block to `queue`. What does not fit is the tail, which is the least use.
template <typename Queue>
void QueueBlocks(std::shared_ptr<Task> task, Transfer transfer, Queue queue) {
  const auto batch = std::make_shared<const Batch>(std::move(task), std::move(transfer));
  for (size_t i = 0; i < batch->transfer.hashes.size(); ++i) {
    if (!queue(Block{batch, i})) return batch->task->SettleFrom(i, Outcome::kDropped, kQueueFull);
  }
}

// Running out of memory fails one block, not the engine.
template <typename Work>
Status CatchAsStatus(Work work) {
  try {
    return work();
  } catch (const std::exception& error) {
    return {Outcome::kFailed, error.what()};
  }
}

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
