// Blocks as files, in directories that any number of processes and hosts share.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ucm/file_system.h"
#include "ucm/stage.h"

namespace ucm {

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
