// Where the engine's KV lives.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ucm/task.h"

namespace ucm {

// A point in the engine's stream of compute. Thread-safe.
class Fence {
 public:
  virtual ~Fence() = default;
  // Returns once the compute before that point has finished, or with kCancelled once `wanted` has
  // said no.
  virtual Status Wait(const std::function<bool()>& wanted) = 0;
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

  // One block's bytes on their way. It keeps its buffer valid for as long as it lives. The device
  // makes one call at a time, from any thread.
  class Copy {
   public:
    virtual ~Copy() = default;
    // The copy's turn has come. Appends its runs, or returns false, after which no call follows.
    virtual bool Begin(std::vector<Run>& runs) = 0;
    // It has run past its deadline, and may still land at any time until End().
    virtual void Stall(const Status& status) = 0;
    // Nothing is in flight any more. A copy that cannot be tried gets this call alone.
    virtual void End(const Status& status) = 0;
  };

  // Of the buffers that are in use. Copies through pageable ones are slower.
  struct Pinning {
    size_t pinned_bytes = 0;
    size_t pageable_bytes = 0;
  };

  virtual ~Device() = default;

  // Never waits for an accelerator, so that one thread can keep many blocks in flight.
  virtual void Submit(Direction direction, std::unique_ptr<Copy> copy) = 0;

  // Makes copies through `buffers` as quick as it can, for as long as the result is kept. `owner`
  // keeps them mapped, and is held until the device has let go of them.
  virtual std::shared_ptr<void> Pin(std::span<std::byte> /*buffers*/,
                                    std::shared_ptr<void> /*owner*/) {
    return nullptr;
  }
  virtual Pinning pinning() const { return {}; }

  // Marks what has been queued on the engine's stream so far. Null if the device has no streams
  // to mark. Throws std::runtime_error if the stream is capturing a graph.
  virtual std::shared_ptr<Fence> Mark(uintptr_t /*stream*/) { return nullptr; }

  // For the log.
  virtual std::string Describe() const = 0;
  // Warnings for the operator that belong to no task. Each is returned once.
  virtual std::vector<std::string> TakeNotices() { return {}; }
};

// Copies on the thread that submits.
std::shared_ptr<Device> HostDevice();

}  // namespace ucm
