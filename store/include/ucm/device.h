// Where the engine's KV lives.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "ucm/task.h"

namespace ucm {

// A point in the engine's stream of compute. Thread-safe.
class Fence {
 public:
  virtual ~Fence() = default;
  // Returns once the compute before that point has finished.
  virtual Status Wait() = 0;
};

// Moves bytes between the engine's memory and the store's own buffers. Thread-safe.
class Device {
 public:
  enum class Direction { kToEngine, kFromEngine };

  struct Run {
    uintptr_t engine;
    std::byte* buffer;
    size_t size;
  };

  static constexpr size_t kMaxBatch = 1024;

  virtual ~Device() = default;

  // Takes at most kMaxBatch runs, within pinned buffers. Whether it succeeds or fails, nothing is
  // in flight when it returns.
  virtual Status Copy(Direction direction, std::span<const Run> runs) = 0;

  // These two are for the engine's thread, and throw std::runtime_error.

  // Makes `buffers` fit for Copy(), for as long as the result is kept.
  virtual std::shared_ptr<void> Pin(std::span<std::byte> buffers) = 0;
  // Marks what has been queued on the engine's stream so far. Null if compute is synchronous.
  virtual std::shared_ptr<Fence> Mark(uintptr_t stream) = 0;

  // For the log.
  virtual std::string Describe() const = 0;
};

std::shared_ptr<Device> HostDevice();

}  // namespace ucm
