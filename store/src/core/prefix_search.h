// Answers a PrefixQuery with rounds of plain lookups, so that it works on every pipeline. The
// thread that ends one round starts the next.
#pragma once

#include <memory>
#include <mutex>

#include "ucm/stage.h"

namespace ucm {

// Lets store threads start lookups in a pipeline, for as long as that exists. Thread-safe.
class StageGate {
 public:
  explicit StageGate(Stage& stage) : stage_(&stage) {}

  // After Close(), this cancels the task instead.
  void Lookup(const std::shared_ptr<Task>& task, Query query);
  // Once this has returned, the gate no longer uses the stage.
  void Close();

 private:
  // A stage that answers at once starts the next round from within Lookup().
  std::recursive_mutex mutex_;

  // Guarded by mutex_:
  Stage* stage_;
};

// Settles every block of `task`, which expires by `deadline`. The search ends when the task does.
void StartPrefixSearch(std::shared_ptr<StageGate> gate, const std::shared_ptr<Task>& task,
                       PrefixQuery query, Clock::time_point deadline);

}  // namespace ucm
