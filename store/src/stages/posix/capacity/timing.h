// The intervals of the collector and the writers. They are all multiples of the lease's timeout, so
// that a test can shorten them together. The comments give them for the default of 3 s.
#pragma once

#include "ucm/task.h"

namespace ucm::capacity {

struct Timing {
  // A lease whose counter has not moved for this long is stale.
  Clock::duration lease_timeout;

  // The collector reports at least this often: 0.2 s while anyone writes, and otherwise 0.5 s.
  Clock::duration busy_report = lease_timeout / 15;
  Clock::duration idle_report = lease_timeout / 6;
  // A process with writes that no report has counted reads the report this often: 0.25 s.
  Clock::duration poll = lease_timeout / 12;
  // An idle process renews its tally every 6 s, and counts as dead after 30 s.
  Clock::duration heartbeat = lease_timeout * 2;
  Clock::duration dead_after = lease_timeout * 10;
  // The pause between the collector's spot checks, and after a round that got nowhere: 1 s.
  Clock::duration rest = lease_timeout / 3;
  // The periods of the two limits on shrinking for lack of space: 10 s and 10 minutes.
  Clock::duration short_period = lease_timeout * 10 / 3;
  Clock::duration long_period = lease_timeout * 200;
};

}  // namespace ucm::capacity
