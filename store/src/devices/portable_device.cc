#include "devices/portable_device.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace ucm {

Status ManualFence::Wait(const std::function<bool()>& wanted) {
  std::unique_lock lock(mutex_);
  while (!opened_.wait_for(lock, kRecheck, [this] { return status_.has_value(); })) {
    if (!wanted()) return {Outcome::kCancelled};
  }
  return *status_;
}

void ManualFence::Open(Status status) {
  std::lock_guard lock(mutex_);
  status_ = std::move(status);
  opened_.notify_all();
}

std::vector<StagedRuns> StagedRuns::Split(std::span<const Device::Run> runs, size_t capacity) {
  if (capacity == 0) throw std::invalid_argument("a staging buffer cannot be empty");
  std::vector<Device::Run> sorted;
  for (const auto& [engine, buffer, size] : runs) {
    for (size_t at = 0; at < size; at += capacity) {
      sorted.push_back({engine + at, buffer + at, std::min(capacity, size - at)});
    }
  }
  std::ranges::sort(sorted, {}, [](auto run) { return std::pair(run.size, run.engine); });

  std::vector<StagedRuns> all;
  size_t room = 0;
  for (const Device::Run& run : sorted) {
    if (run.size > room) {
      all.emplace_back();
      room = capacity;
    }
    all.back().runs_.push_back(run);
    room -= run.size;
  }
  return all;
}

void StagedRuns::Pack(std::byte* staging) const {
  for (const Device::Run& run : runs_) {
    std::memcpy(staging, run.buffer, run.size);
    staging += run.size;
  }
}

void StagedRuns::Unpack(const std::byte* staging) const {
  for (const Device::Run& run : runs_) {
    std::memcpy(run.buffer, staging, run.size);
    staging += run.size;
  }
}

PortableDevice::PortableDevice(std::string place, std::string path, size_t streams,
                               Clock::duration timeout)
    : queue({{path},
             streams,
             timeout,
             [](const CopyBatch&) {
               static constexpr size_t kOnlyPath[] = {0};
               return std::span<const size_t>(kOnlyPath);
             }}),
      description_(place + ", " + path + " copies") {}

}  // namespace ucm
