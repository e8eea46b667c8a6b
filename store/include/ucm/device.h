// The interface between the store and the hardware that holds the engine's KV cache.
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

// A point in the engine's compute stream, like a CUDA event. Thread-safe.
class Fence {
 public:
  virtual ~Fence() = default;
  // Blocks until the compute before the fence has finished. It polls `wanted` meanwhile, and
  // returns kCancelled once that is false.
  virtual Status Wait(const std::function<bool()>& wanted) = 0;
};

// Copies bytes between the engine's memory and the store's buffers. Thread-safe.
class Device {
 public:
  enum class Direction { kToEngine, kFromEngine };

  // A contiguous range to copy: `size` bytes at the device address `engine`, and at `buffer` in
  // host memory.
  struct Run {
    uintptr_t engine;
    std::byte* buffer;
    size_t size;
  };

  // The copy of a chunk, or of some of its parts. The object keeps its host buffer valid for as
  // long as it lives. The device calls its methods from any thread, but never two at once.
  class Copy {
   public:
    virtual ~Copy() = default;
    // Called when the device is about to start the copy. Appends the copy's runs and returns true,
    // or returns false if the copy is no longer wanted. No other call follows false.
    virtual bool Begin(std::vector<Run>& runs) = 0;
    // Called when the copy has passed its deadline. Its bytes may still arrive at any time until
    // End().
    virtual void Stall(const Status& status) = 0;
    // Called when none of the copy's bytes are in flight any more. If the device cannot even try
    // the copy, this is the only call.
    virtual void End(const Status& status) = 0;
  };

  // How many bytes of the store's buffers are pinned. Copies through pageable memory are slower.
  struct Pinning {
    size_t pinned_bytes = 0;
    size_t pageable_bytes = 0;
  };

  virtual ~Device() = default;

  // Starts or queues the copy. The call never waits for an accelerator, so one thread can keep many
  // copies in flight.
  virtual void Submit(Direction direction, std::unique_ptr<Copy> copy) = 0;
  // Returns whether the CPU makes each copy, inside Submit().
  virtual bool CopiesInline() const { return false; }

  // Pins as much of `buffers` as possible, until the result is destroyed. `owner` keeps the buffers
  // mapped, and the device holds it until they are unpinned.
  virtual std::shared_ptr<void> Pin(std::span<std::byte> /*buffers*/,
                                    std::shared_ptr<void> /*owner*/) {
    return nullptr;
  }
  virtual Pinning pinning() const { return {}; }

  // Returns a fence after the work that is queued on the engine's `stream` so far, or null if the
  // device has no streams. Throws std::runtime_error if the stream is capturing a graph.
  virtual std::shared_ptr<Fence> Mark(uintptr_t /*stream*/) { return nullptr; }

  // Returns a description for the log, such as "cuda:0, batch copies".
  virtual std::string Describe() const = 0;
  // Returns the warnings for the operator that belong to no task. Each is returned once.
  virtual std::vector<std::string> TakeNotices() { return {}; }
};

// Returns the device for a KV cache in host memory. It copies inside Submit().
std::shared_ptr<Device> HostDevice();

}  // namespace ucm
