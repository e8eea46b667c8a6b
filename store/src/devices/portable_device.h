// The native side of a device whose copies another library makes. ucm_adapt.devices makes them with
// torch.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "devices/copy_queue.h"

namespace ucm {

// A fence that its owner opens, once the engine's compute has finished. Thread-safe.
class ManualFence final : public Fence {
 public:
  Status Wait(const std::function<bool()>& wanted) override;
  void Open(Status status);

 private:
  std::mutex mutex_;
  std::condition_variable opened_;

  // Guarded by mutex_:
  std::optional<Status> status_;
};

// Runs of a batch, laid out back to back in a staging buffer. They are sorted by size and then by
// address, so that the pages of one tensor are adjacent, and one indexed copy can move them all.
class StagedRuns {
 public:
  // Splits the runs into groups of at most `capacity` bytes each.
  static std::vector<StagedRuns> Split(std::span<const Device::Run> runs, size_t capacity);

  const std::vector<Device::Run>& runs() const { return runs_; }
  // Pack() copies from the store's buffers to the staging buffer, and Unpack() copies back.
  void Pack(std::byte* staging) const;
  void Unpack(const std::byte* staging) const;

 private:
  std::vector<Device::Run> runs_;
};

// This device only queues copies. Its owner's threads take batches from `queue`, copy them, and end
// them.
class PortableDevice final : public Device {
 public:
  PortableDevice(std::string place, std::string path, size_t streams, Clock::duration timeout);

  void Submit(Direction direction, std::unique_ptr<Copy> copy) override {
    queue.Push(direction, std::move(copy));
  }
  std::string Describe() const override { return description_; }
  std::vector<std::string> TakeNotices() override { return queue.TakeNotices(); }

  CopyQueue queue;

 private:
  const std::string description_;
};

}  // namespace ucm
