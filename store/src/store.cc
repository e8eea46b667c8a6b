#include "ucm/store.h"

#include <stdexcept>

namespace ucm {
namespace {

void Validate(const Transfer& transfer) {
  using std::to_string;
  if (!transfer.memory) throw std::invalid_argument("a transfer needs memory");
  if (transfer.hashes.size() != transfer.slots.size()) {
    throw std::invalid_argument(to_string(transfer.hashes.size()) + " hashes, but " +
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

void Store::Prepare(const Memory& memory) {
  std::lock_guard lock(mutex_);
  OpenStage().Prepare(memory);
}

std::shared_ptr<Task> Store::Lookup(Query query, Clock::duration timeout) {
  if (query.partitions.empty()) throw std::invalid_argument("a lookup needs a partition");
  std::lock_guard lock(mutex_);
  auto task = NewTask(query.hashes.size(), timeout);
  OpenStage().Lookup(task, std::move(query));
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
  OpenStage().Prepare(*transfer.memory);
  auto task = NewTask(transfer.hashes.size(), timeout);
  OpenStage().Load(task, std::move(transfer));
  return task;
}

std::shared_ptr<Task> Store::Dump(Transfer transfer, Clock::duration timeout) {
  Validate(transfer);
  transfer.parts = transfer.memory->all_parts();
  std::lock_guard lock(mutex_);
  OpenStage().Prepare(*transfer.memory);
  auto task = NewTask(transfer.hashes.size(), timeout);
  OpenStage().Dump(task, std::move(transfer));
  return task;
}

Health Store::CheckHealth() {
  std::lock_guard lock(mutex_);
  return OpenStage().CheckHealth();
}

std::vector<std::string> Store::TakeNotices() {
  std::lock_guard lock(mutex_);
  return stage_ ? stage_->TakeNotices() : std::vector<std::string>{};
}

void Store::Close(Clock::duration drain) {
  std::unique_lock lock(mutex_);
  const auto stage = std::move(stage_);
  const auto tasks = std::move(tasks_);
  lock.unlock();
  if (!stage) return;

  const bool stalled = stage->CheckHealth().state == Health::State::kStalled;
  const auto until = stalled ? Clock::now() : Clock::now() + drain;
  for (const auto& weak : tasks) {
    if (auto task = weak.lock(); task && !task->Wait(until)) {
      task->Cancel();
      task->Wait();
    }
  }
}

Stage& Store::OpenStage() {
  if (!stage_) throw std::logic_error("the store is closed");
  return *stage_;
}

std::shared_ptr<Task> Store::NewTask(size_t blocks, Clock::duration timeout) {
  if (tasks_.size() >= prune_at_) {
    std::erase_if(tasks_, [](const auto& task) { return task.expired(); });
    prune_at_ = 2 * tasks_.size() + 64;
  }
  auto task = std::make_shared<Task>(blocks, timeout);
  tasks_.push_back(task);
  return task;
}

}  // namespace ucm
