#include "core/lost_saves.h"

#include "stages/batch.h"

namespace ucm {
namespace {

// Losses come in bursts, between which other saves succeed. So one loss shows for this long, which
// is also long enough for the metrics to see it.
constexpr std::chrono::seconds kLossShowsFor{5};
constexpr std::string_view kTooSlow =
    "storage is too slow for the rate of saves, so they passed their deadline (timeout_ms)";

}  // namespace

std::string LostSaves::Note(Outcome outcome, std::string_view error) {
  std::string delay;
  for (const auto& [name, stage] : stages_) delay += stage->save_delay.Cause();
  std::string cause;
  if (outcome == Outcome::kExpired) {
    cause = delay.empty() ? kTooSlow : delay;
  } else if (outcome == Outcome::kDropped && error == kQueueFull) {
    cause = std::string(error) + (delay.empty() ? "" : ", because " + delay);
  } else if (outcome == Outcome::kCancelled) {
    // An engine cancels a save that holds its blocks for too long, but also for reasons of its own.
    cause = delay;
  }
  if (cause.empty()) return std::string(error);
  latest_.Explain(cause, kLossShowsFor);
  return cause;
}

Health LostSaves::AddTo(Health stages) {
  // An outage explains the losses around it, and they end with it.
  if (stages.state == Health::State::kStalled) latest_.Clear();
  if (stages.state != Health::State::kOk) return stages;
  const std::string cause = latest_.Cause();
  return cause.empty() ? stages : Health{Health::State::kFailing, "saves are being lost: " + cause};
}

}  // namespace ucm
