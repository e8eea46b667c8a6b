// A load or dump as stages work through it: one block at a time.
#pragma once

#include <exception>
#include <memory>
#include <string_view>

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

}  // namespace ucm
