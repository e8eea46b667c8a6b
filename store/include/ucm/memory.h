// The engine's KV memory, as the store sees it.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "ucm/device.h"

namespace ucm {

// `size` bytes of every slot; those of slot i start at `address + i * stride`.
struct Fragment {
  uintptr_t address;
  size_t size;
  size_t stride;
};

// The parts [first, end) of a block. A part is typically a layer.
struct PartRange {
  size_t first;
  size_t end;
};

// Equal slots, each of which holds one block. Thread-safe.
class Memory {
 public:
  // Throws std::invalid_argument for an empty part, or for fragments that cannot be slots.
  Memory(std::shared_ptr<Device> device, const std::vector<std::vector<Fragment>>& parts,
         size_t slots, size_t element_size = 2);

  const std::shared_ptr<Device>& device() const { return device_; }
  size_t slots() const { return slots_; }
  const std::vector<size_t>& part_sizes() const { return part_sizes_; }
  size_t part_offset(size_t part) const { return part_offsets_[part]; }
  size_t block_size() const { return part_offsets_.back(); }
  // Equal for memories with equal part sizes.
  uint32_t shape() const { return shape_; }
  // Only a hint for compression.
  size_t element_size() const { return element_size_; }
  PartRange all_parts() const { return {0, parts_.size()}; }

  // Appends the runs between a slot's parts and `buffer`, where they lie back to back.
  void AppendRuns(size_t slot, PartRange parts, std::byte* buffer,
                  std::vector<Device::Run>& runs) const;
  // If it succeeds, EndCopy() has to follow, unless the device hangs.
  Status BeginCopy();
  void StallCopy();
  void EndCopy(bool stalled);

  // Waits for running copies and fails all later ones. Returns whether the owner can free the
  // memory, which it must not while a stalled copy may touch it.
  bool Revoke();

 private:
  std::vector<std::vector<Fragment>> parts_;
  std::vector<size_t> part_sizes_;
  std::vector<size_t> part_offsets_{0};
  uint32_t shape_;
  size_t slots_;
  size_t element_size_;
  const std::shared_ptr<Device> device_;
  std::mutex mutex_;
  std::condition_variable idle_;
  size_t running_ = 0;
  size_t stalled_ = 0;
  bool revoked_ = false;
};

}  // namespace ucm
