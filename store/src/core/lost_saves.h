// Gives the cause of saves that are lost without any error from storage, and shows it in the
// store's health.
#pragma once

#include <string>
#include <string_view>

#include "ucm/counters.h"
#include "ucm/health.h"

namespace ucm {

// Thread-safe.
class LostSaves {
 public:
  explicit LostSaves(CountersByStage stages) : stages_(std::move(stages)) {}

  // The Task::OnLoss of every dump.
  std::string Note(Outcome outcome, std::string_view error);
  // Returns the stages' health if they have a fault, and otherwise what the recent losses say.
  Health AddTo(Health stages);

 private:
  const CountersByStage stages_;
  SaveDelay latest_;
};

}  // namespace ucm
