// Blocks as files, in directories that any number of processes and hosts share.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "ucm/file_system.h"
#include "ucm/stage.h"

namespace ucm {

// The defaults belong to the settings, in Python.
struct PosixOptions {
  std::vector<std::string> roots;  // existing directories
  bool direct_io;
  size_t transfer_threads;  // for reads, and as many again for writes
  size_t lookup_threads;
  size_t max_queued_blocks;                  // in each queue
  size_t buffer_bytes;                       // half for reads and half for writes
  std::chrono::milliseconds probe_interval;  // zero: never probe
  std::chrono::milliseconds probe_timeout;
};

// Does no I/O itself, so it returns at once on a stuck mount.
std::unique_ptr<Stage> NewPosixStage(const PosixOptions& options,
                                     std::shared_ptr<FileSystem> files);

}  // namespace ucm
