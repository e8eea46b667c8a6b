#include "ucm/store.h"

#include <algorithm>
#include <iterator>
#include <stdexcept>

#include "core/lost_saves.h"
#include "core/prefix_search.h"

namespace ucm {
namespace {

void Validate(const Usage& usage, size_t most_blocks = SIZE_MAX) {
  if (usage.extents.size() != (usage.partition.owner ? usage.hashes.size() : 0)) {
    throw std::invalid_argument("a ChunkPartition takes chunks, and a Partition takes hashes");
  }
  for (const Extent extent : usage.extents) {
    if (extent.blocks == 0) throw std::invalid_argument("a chunk needs at least one block");
    if (extent.blocks > most_blocks) {
      throw std::invalid_argument("a chunk has " + std::to_string(extent.blocks) +
                                  " blocks, but the memory's chunk_blocks is " +
                                  std::to_string(most_blocks));
    }
  }
}

void Validate(const Transfer& transfer) {
  using std::to_string;
  if (!transfer.memory) throw std::invalid_argument("a transfer needs memory");
  Validate(transfer, transfer.memory->chunking().blocks);
  if (transfer.Blocks() != transfer.slots.size()) {
    throw std::invalid_argument(to_string(transfer.Blocks()) +
                                (transfer.partition.owner ? " blocks, but " : " hashes, but ") +
                                to_string(transfer.slots.size()) + " slots");
  }
  for (size_t slot : transfer.slots) {
    if (slot >= transfer.memory->slots()) {
      throw std::invalid_argument("slot " + to_string(slot) + " is outside a memory of " +
                                  to_string(transfer.memory->slots()) + " slots");
    }
  }
}

}  // namespace

Store::Store(std::unique_ptr<Stage> stage)
    : counters_(stage->ListCounters()),
      lost_saves_(std::make_shared<LostSaves>(counters_)),
      gate_(std::make_shared<StageGate>(*stage)),
      stage_(std::move(stage)) {}

void Store::Prepare(const Memory& memory) {
  std::lock_guard lock(mutex_);
  PrepareLocked(memory);
}

std::shared_ptr<Task> Store::Lookup(Query query, Clock::duration timeout) {
  if (query.partitions.empty()) throw std::invalid_argument("a lookup needs a partition");
  std::lock_guard lock(mutex_);
  auto task = NewTask(query.hashes.size(), timeout);
  OpenStage().Lookup(task, std::move(query));
  return task;
}

std::shared_ptr<Task> Store::LookupPrefix(PrefixQuery query, Clock::duration timeout) {
  if (query.partitions.empty()) throw std::invalid_argument("a lookup needs a partition");
  if (query.chunk_blocks == 0) throw std::invalid_argument("a chunk needs at least one block");
  std::lock_guard lock(mutex_);
  OpenStage();
  auto task = NewTask(query.hashes.size(), timeout);
  StartPrefixSearch(gate_, task, std::move(query), Clock::now() + timeout);
  return task;
}

std::shared_ptr<Task> Store::Load(Transfer transfer, Clock::duration timeout) {
  Validate(transfer);
  const size_t parts = transfer.memory->all_parts().end;
  if (transfer.parts.first >= transfer.parts.end || transfer.parts.end > parts) {
    throw std::invalid_argument("the range of parts is empty, or outside a block of " +
                                std::to_string(parts) + " parts");
  }
  std::lock_guard lock(mutex_);
  PrepareLocked(*transfer.memory);
  auto task = NewTask(transfer.Blocks(), timeout);
  OpenStage().Load(task, std::move(transfer));
  return task;
}

std::shared_ptr<Task> Store::Dump(Transfer transfer, Clock::duration timeout) {
  Validate(transfer);
  transfer.parts = transfer.memory->all_parts();
  std::lock_guard lock(mutex_);
  PrepareLocked(*transfer.memory);
  auto task = NewTask(transfer.Blocks(), timeout, std::bind_front(&LostSaves::Note, lost_saves_));
  OpenStage().Dump(task, std::move(transfer));
  return task;
}

void Store::Touch(const Usage& usage) {
  Validate(usage);
  std::lock_guard lock(mutex_);
  OpenStage().Touch(usage);
}

std::shared_ptr<Task> Store::Prefetch(Transfer transfer, Clock::duration timeout) {
  if (!transfer.memory || !transfer.slots.empty()) {
    throw std::invalid_argument("a prefetch needs memory, and no slots");
  }
  Validate(transfer, transfer.memory->chunking().blocks);
  std::lock_guard lock(mutex_);
  MemoryTier& tier = Tier();
  PrepareLocked(*transfer.memory);
  auto task = NewTask(transfer.Blocks(), timeout);
  tier.Prefetch(task, std::move(transfer));
  return task;
}

void Store::ClearMemoryTier() {
  std::lock_guard lock(mutex_);
  Tier().Clear();
}

std::vector<MemoryTier::Change> Store::TakeMemoryTierChanges() {
  std::lock_guard lock(mutex_);
  return Tier().TakeChanges();
}

Health Store::CheckHealth() {
  std::lock_guard lock(mutex_);
  return lost_saves_->AddTo(OpenStage().CheckHealth());
}

std::vector<std::string> Store::TakeNotices() {
  std::lock_guard lock(mutex_);
  auto notices = stage_ ? stage_->TakeNotices() : std::vector<std::string>{};
  for (const auto& device : devices_) {
    std::ranges::move(device->TakeNotices(), std::back_inserter(notices));
  }
  return notices;
}

void Store::Close(Clock::duration drain) {
  std::unique_lock lock(mutex_);
  const auto devices = std::move(devices_);
  const auto stage = std::move(stage_);
  lock.unlock();
  if (!stage) return;

  const bool stalled = stage->CheckHealth().state == Health::State::kStalled;
  const auto until = stalled ? Clock::now() : Clock::now() + drain;
  for (const auto& task : tasks_.Take()) {
    if (!task->Wait(until)) {
      task->Cancel();
      task->Wait();
    }
  }
  gate_->Close();
}

Stage& Store::OpenStage() {
  if (!stage_) throw std::logic_error("the store is closed");
  return *stage_;
}

void Store::PrepareLocked(const Memory& memory) {
  OpenStage().Prepare(memory);
  if (std::ranges::count(devices_, memory.device()) == 0) devices_.push_back(memory.device());
}

MemoryTier& Store::Tier() {
  auto* tier = dynamic_cast<MemoryTier*>(&OpenStage());
  if (!tier) throw std::logic_error("the pipeline has no Cache stage");
  return *tier;
}

std::shared_ptr<Task> Store::NewTask(size_t blocks, Clock::duration timeout, Task::OnLoss on_loss) {
  auto task = std::make_shared<Task>(blocks, timeout, std::move(on_loss));
  tasks_.Add(task);
  return task;
}

}  // namespace ucm
