#include "ucm/memory.h"

#include <array>
#include <cstring>
#include <limits>
#include <mutex>
#include <stdexcept>

namespace ucm {
namespace {

class Host final : public Device {
 public:
  bool Copy(Direction direction, std::span<const Run> runs) override {
    for (const Run& run : runs) {
      auto* engine = reinterpret_cast<std::byte*>(run.engine);
      if (direction == Direction::kToEngine) {
        std::memcpy(engine, run.buffer, run.size);
      } else {
        std::memcpy(run.buffer, engine, run.size);
      }
    }
    return true;
  }
};

void Validate(const Fragment& fragment, size_t slots) {
  if (fragment.address == 0) throw std::invalid_argument("a fragment's address is null");
  if (fragment.size == 0) throw std::invalid_argument("a fragment is empty");
  if (slots > 1 && fragment.stride < fragment.size) {
    throw std::invalid_argument("a fragment's stride is below its size, so slots overlap");
  }
  const size_t room = std::numeric_limits<uintptr_t>::max() - fragment.address;
  if (fragment.size > room ||
      (slots > 1 && fragment.stride > (room - fragment.size) / (slots - 1))) {
    throw std::invalid_argument("a fragment runs past the end of the address space");
  }
}

}  // namespace

std::shared_ptr<Device> HostDevice() { return std::make_shared<Host>(); }

Memory::Memory(std::shared_ptr<Device> device, const std::vector<std::vector<Fragment>>& parts,
               size_t slots)
    : slots_(slots), device_(std::move(device)) {
  if (slots == 0 || parts.empty()) throw std::invalid_argument("memory needs a slot and a part");
  for (const auto& fragments : parts) {
    if (fragments.empty()) throw std::invalid_argument("a part has no fragments");
    auto& merged = parts_.emplace_back();
    size_t& size = part_sizes_.emplace_back(0);
    for (const Fragment& fragment : fragments) {
      size += fragment.size;
      if (!merged.empty() && merged.back().stride == fragment.stride &&
          merged.back().address + merged.back().size == fragment.address) {
        merged.back().size += fragment.size;
      } else {
        merged.push_back(fragment);
      }
      Validate(merged.back(), slots);
    }
  }
}

bool Memory::Copy(Device::Direction direction, size_t slot, PartRange parts,
                  std::byte* buffer) const {
  std::shared_lock lock(mutex_);
  if (!device_) return false;
  std::array<Device::Run, Device::kMaxBatch> batch;
  size_t count = 0;
  for (size_t part = parts.first; part < parts.end; ++part) {
    for (const Fragment& fragment : parts_[part]) {
      if (count == batch.size()) {
        if (!device_->Copy(direction, batch)) return false;
        count = 0;
      }
      batch[count++] = {fragment.address + slot * fragment.stride, buffer, fragment.size};
      buffer += fragment.size;
    }
  }
  return device_->Copy(direction, {batch.data(), count});
}

void Memory::Revoke() {
  std::lock_guard lock(mutex_);
  device_.reset();
}

}  // namespace ucm
