// Blocks as files, in directories that any number of processes and hosts share.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ucm/file_system.h"
#include "ucm/stage.h"

namespace ucm {

// The defaults of both belong to the settings, in Python.

struct HealthOptions {
  Clock::duration probe_interval;  // zero: never probe, and never give storage up
  Clock::duration probe_timeout;
  // Storage is given up after this many failures among that many probes,
  size_t probe_failures;
  size_t probe_window;
  // or after this many failed lookups and reads in a row within that time (zero: never).
  size_t passive_failures;
  Clock::duration passive_window;
  // It then rests, for longer each time, until it has stayed well for `stable_after`.
  Clock::duration initial_cooldown;
  Clock::duration max_cooldown;
  double backoff;
  Clock::duration stable_after;
};

struct PosixOptions {
  std::vector<std::string> roots;  // existing directories
  bool direct_io;
  size_t transfer_threads;  // for reads, and as many again for writes
  size_t lookup_threads;
  size_t max_queued_blocks;  // in each queue
  size_t buffer_bytes;       // half for reads and half for writes
  HealthOptions health;
  size_t capacity_bytes;  // of all roots together, whoever wrote to them; zero: no limit
  bool compress;
  // A block that is unused for this long is missing; zero: no limit. A stage that `sweeps` also
  // removes those that nobody asks for, whoever wrote them.
  Clock::duration max_age{};
  bool sweeps = true;
};

// Does no I/O on the roots itself, so it returns at once on a stuck mount. If the mount that a root
// is on now goes, the stage writes nothing in its place, and its probes fail until it is back.
std::unique_ptr<Stage> NewPosixStage(const PosixOptions& options,
                                     std::shared_ptr<FileSystem> files);

}  // namespace ucm
