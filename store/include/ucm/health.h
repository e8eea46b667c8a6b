// The health of a stage's storage, and the settings of the circuit breaker that acts on it.
#pragma once

#include <cstddef>
#include <string>

#include "ucm/task.h"

namespace ucm {

struct Health {
  enum class State {
    kOk,
    kFailing,  // Storage answers, but with errors.
    kStalled,  // The circuit breaker is open, and work is dropped until a probe succeeds.
  };

  State state = State::kOk;
  // The cause of any state but kOk, for the operator.
  std::string detail;
};

// The defaults are those of the `store_health` settings, in Python.
struct HealthOptions {
  // Zero turns probing off, and then the circuit breaker never opens.
  Clock::duration probe_interval;
  // A probe that takes longer than this opens the breaker.
  Clock::duration probe_timeout;
  // The breaker also opens once `probe_failures` of the last `probe_window` probes have failed.
  size_t probe_failures;
  size_t probe_window;
  // The breaker also opens after `passive_failures` lookups and reads in a row have failed within
  // `passive_window`. Zero failures turns this rule off.
  size_t passive_failures;
  Clock::duration passive_window;
  // The breaker stays open for at least a cooldown. If it opens again within `stable_after` of
  // closing, the cooldown is multiplied by `backoff`, up to `max_cooldown`.
  Clock::duration initial_cooldown;
  Clock::duration max_cooldown;
  double backoff;
  Clock::duration stable_after;
};

}  // namespace ucm
