// The store's side of a device whose copies another library makes. ucm_adapt.devices has torch's.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "devices/copy_queue.h"

namespace ucm {

// A fence that whoever watches the engine's stream opens.
class ManualFence final : public Fence {
 public:
  Status Wait(const std::function<bool()>& wanted) override;
  void Open(Status status);

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  std::optional<Status> status_;
};

// A batch's runs as they lie back to back in a staging buffer: by size, then by address, so that
// equal pages of one tensor are neighbours, and one indexed copy can move them all.
class StagedRuns {
 public:
  // As many as it takes for each to fit in `capacity` bytes.
  static std::vector<StagedRuns> Split(std::span<const Device::Run> runs, size_t capacity);

  const std::vector<Device::Run>& runs() const { return runs_; }
  // From the store's buffers to the staging buffer, and back.
  void Pack(std::byte* staging) const;
  void Unpack(const std::byte* staging) const;

 private:
  std::vector<Device::Run> runs_;
};

// Its owner's threads take batches from `queue`, copy them, and end them.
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
