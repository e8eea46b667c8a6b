// The front of a pipeline: checks requests, gives them deadlines, and shuts down.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ucm/stage.h"

namespace ucm {

// Thread-safe. Only Close() and the destructor wait, and never for stuck storage. A malformed
// request throws std::invalid_argument, and use after Close() throws std::logic_error.
class Store {
 public:
  explicit Store(std::unique_ptr<Stage> stage) : stage_(std::move(stage)) {}
  ~Store() { Close(Clock::duration::zero()); }

  // Optional: does ahead of time what the first transfer with this memory would.
  void Prepare(const Memory& memory);
  std::shared_ptr<Task> Lookup(Query query, Clock::duration timeout);
  std::shared_ptr<Task> Load(Transfer transfer, Clock::duration timeout);
  std::shared_ptr<Task> Dump(Transfer transfer, Clock::duration timeout);
  Health CheckHealth();
  std::vector<std::string> TakeNotices();

  // Gives unfinished tasks `drain` to finish, and cancels the rest.
  void Close(Clock::duration drain);

 private:
  Stage& OpenStage();
  std::shared_ptr<Task> NewTask(size_t blocks, Clock::duration timeout);

  std::mutex mutex_;
  std::unique_ptr<Stage> stage_;
  std::vector<std::weak_ptr<Task>> tasks_;
  size_t prune_at_ = 64;
};

}  // namespace ucm
