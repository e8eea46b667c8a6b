// Splits a load or dump into blocks, which stages process one at a time.
#pragma once

#include <exception>
#include <memory>
#include <string_view>

#include "ucm/stage.h"

namespace ucm {

inline constexpr std::string_view kQueueFull = "the store's queue is full";

// A transfer and its task. The blocks of the transfer share this object.
struct Batch {
  Batch(std::shared_ptr<Task> t, Transfer x) : task(std::move(t)), transfer(std::move(x)) {}

  const std::shared_ptr<Task> task;
  const Transfer transfer;
};

// One block of a batch. It is cheap to copy into a job.
struct Block {
  std::shared_ptr<const Batch> batch;
  size_t index;

  const Transfer& transfer() const { return batch->transfer; }
  const Memory& memory() const { return *transfer().memory; }
  Address address() const { return transfer().AddressOf(index); }
  Use use() const { return transfer().UseOf(index); }
  bool Pending() const { return batch->task->Pending(index); }
  void Settle(const Status& status) const {
    batch->task->Settle(index, status.outcome, status.error);
  }
};

// Calls `queue` for each block, in order. Once `queue` returns false, that block and the rest are
// dropped. They are the deepest blocks, and so the least useful.
template <typename Queue>
void QueueBlocks(std::shared_ptr<Task> task, Transfer transfer, Queue queue) {
  const auto batch = std::make_shared<const Batch>(std::move(task), std::move(transfer));
  for (size_t i = 0; i < batch->transfer.hashes.size(); ++i) {
    if (!queue(Block{batch, i})) return batch->task->SettleFrom(i, Outcome::kDropped, kQueueFull);
  }
}

// Runs `work`, and turns an exception into kFailed. Running out of memory then fails one block, and
// does not terminate the engine.
template <typename Work>
Status CatchAsStatus(Work work) {
  try {
    return work();
  } catch (const std::exception& error) {
    return {Outcome::kFailed, error.what()};
  }
}

}  // namespace ucm
