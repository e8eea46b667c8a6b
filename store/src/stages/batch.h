// Splits a load or dump into chunks, which stages process one at a time.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <string_view>

#include "format/chunk_file.h"
#include "ucm/stage.h"

namespace ucm {

inline constexpr std::string_view kQueueFull = "the store's queue is full";

// A transfer and its task. The chunks of the transfer share this object.
struct Batch {
  Batch(std::shared_ptr<Task> t, Transfer x)
      : task(std::move(t)), transfer(std::move(x)), parts_copied(transfer.hashes.size()) {}

  const std::shared_ptr<Task> task;
  const Transfer transfer;
  const size_t blocks = transfer.Blocks();
  // For each chunk, the number of parts that have been copied to or from the engine.
  mutable std::vector<std::atomic<size_t>> parts_copied;
};

// One chunk of a batch. It is cheap to copy into a job. Its blocks are always settled together.
struct Chunk {
  // Returns the chunk of a transfer that has only one, with a task of its own.
  static Chunk Alone(Transfer transfer, Clock::duration timeout) {
    const size_t blocks = transfer.Blocks();
    auto task = std::make_shared<Task>(blocks, timeout);
    return {std::make_shared<const Batch>(std::move(task), std::move(transfer)), 0, {0, blocks}};
  }

  const Transfer& transfer() const { return batch->transfer; }
  Task& task() const { return *batch->task; }
  const Memory& memory() const { return *transfer().memory; }
  Address address() const { return transfer().AddressOf(index); }
  Extent extent() const { return transfer().ExtentOf(index); }
  Use use() const { return transfer().UseOf(index); }
  Usage usage() const { return transfer().Only(index); }
  size_t raw_size() const { return in_task.blocks * memory().block_size(); }
  // Describes the uncompressed file that has just these blocks.
  ChunkFile File() const { return {address(), extent(), memory()}; }
  bool Pending() const { return task().Pending(in_task.first); }
  void Settle(const Status& status) const { task().Settle(in_task, status); }

  std::shared_ptr<const Batch> batch;
  size_t index;
  Extent in_task;  // Where the chunk's blocks are among the task's outcomes and the slots.
};

// Calls `queue` for each chunk, in order. Once `queue` returns false, that chunk and the rest are
// dropped. They are the deepest chunks, and so the least useful.
template <typename Queue>
void QueueChunks(std::shared_ptr<Task> task, Transfer transfer, Queue queue) {
  const auto batch = std::make_shared<const Batch>(std::move(task), std::move(transfer));
  for (size_t i = 0, first = 0; i < batch->transfer.hashes.size(); ++i) {
    const Chunk chunk{batch, i, {first, batch->transfer.ExtentOf(i).blocks}};
    if (!queue(chunk)) return batch->task->SettleFrom(first, Outcome::kDropped, kQueueFull);
    first = chunk.in_task.end();
  }
}

// Runs `work`, and turns an exception into kFailed. Running out of memory then fails one chunk, and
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
