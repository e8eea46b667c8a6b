// The Posix stage, which keeps blocks as files, in directories that any number of processes and
// hosts share.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ucm/file_system.h"
#include "ucm/stage.h"

namespace ucm {

// The defaults are those of StoreConfig, in Python.
struct PosixOptions {
  std::vector<std::string> roots;  // These directories must exist.
  bool direct_io;
  size_t transfer_threads;  // The threads that read files. As many again write them.
  size_t lookup_threads;
  // The limit of each queue. Blocks beyond it end as kDropped.
  size_t max_queued_blocks;
  // Half of these bytes buffer reads, and half buffer writes.
  size_t buffer_bytes;
  HealthOptions health;
  // The limit for the block files in all roots together, whichever process wrote them. Zero means
  // no limit.
  size_t capacity_bytes;
  bool compress;
  // A block that has been unused for this long counts as missing. Zero means no limit.
  Clock::duration max_age{};
  // Whether the stage also deletes expired files in the background, whichever process wrote them.
  bool sweeps = true;
  // How long the collector's lease may go unrenewed before another process takes it. All the
  // processes of a store need the same value, so only tests change it.
  Clock::duration lease_timeout = std::chrono::seconds(3);
};

// This call does no I/O on the roots, so it returns at once even on a stuck mount. If a root's
// mount goes away later, the stage writes nothing to the disk beneath it, and probes fail until the
// mount is back. Throws std::invalid_argument if there is no root, or if a thread count or the
// queue size is zero.
std::unique_ptr<Stage> NewPosixStage(const PosixOptions& options,
                                     std::shared_ptr<FileSystem> files);

}  // namespace ucm
