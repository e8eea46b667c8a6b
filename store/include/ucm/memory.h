// The layout of the engine's KV cache, as the store sees it.
//
// The cache is an array of slots, each of which holds one block. A block consists of parts,
// typically one for each layer, and a part of fragments, such as its K and its V.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "ucm/device.h"

namespace ucm {

// A contiguous range that every slot has. In slot i, its `size` bytes start at `address + i *
// stride`.
struct Fragment {
  uintptr_t address;
  size_t size;
  size_t stride;
};

// The parts of a block from `first` up to, but not including, `end`.
struct PartRange {
  size_t first;
  size_t end;

  size_t size() const { return end - first; }
};

// How a memory's blocks are stored in format 2.
struct Chunking {
  size_t blocks = 1;        // The most blocks in a chunk.
  size_t block_tokens = 0;  // Zero if unknown.
  // Describes the order of a block's bytes, for each chunk's header. Empty if that is opaque.
  std::string layout{};
};

// Describes memory that the engine owns, and tracks the copies that are using it. Thread-safe.
class Memory {
 public:
  // A buffer that has one part after another, and in each part the pages of `blocks` blocks. A copy
  // leaves out the first `skipped` pages of each part.
  struct Pages {
    std::byte* data;
    size_t blocks = 1;
    size_t skipped = 0;
  };

  // Throws std::invalid_argument if a part is empty, if a fragment is null, is empty, or overlaps
  // itself in the next slot, or if a header cannot hold `chunking`.
  Memory(std::shared_ptr<Device> device, const std::vector<std::vector<Fragment>>& parts,
         size_t slots, size_t element_size = 2, Chunking chunking = {});

  const std::shared_ptr<Device>& device() const { return device_; }
  size_t slots() const { return slots_; }
  const std::vector<size_t>& part_sizes() const { return part_sizes_; }
  size_t PartsSize(PartRange parts) const {
    return part_offsets_[parts.end] - part_offsets_[parts.first];
  }
  size_t block_size() const { return part_offsets_.back(); }
  const Chunking& chunking() const { return chunking_; }
  size_t chunk_size() const { return chunking_.blocks * block_size(); }
  // A checksum of the part sizes. Memories with the same shape can exchange blocks.
  uint32_t shape() const { return shape_; }
  // The bytes in one KV element: 1, 2 or 4. Only compression uses this, as a hint.
  size_t element_size() const { return element_size_; }
  PartRange all_parts() const { return {0, parts_.size()}; }

  // Appends the runs that copy `parts` between the slots and the buffer, in the buffer's order.
  void AppendRuns(std::span<const size_t> slots, PartRange parts, Pages buffer,
                  std::vector<Device::Run>& runs) const;
  // Registers a running copy, and fails after Revoke(). After a success, the caller must call
  // EndCopy() when the copy ends.
  Status BeginCopy();
  // Marks a running copy as stalled, so that Revoke() no longer waits for it.
  void StallCopy();
  void EndCopy(bool stalled);

  // Waits for the running copies, and makes all later ones fail. Returns whether the owner may free
  // the memory, which it must not do while a stalled copy could still touch it.
  bool Revoke();

 private:
  std::vector<std::vector<Fragment>> parts_;
  std::vector<size_t> part_sizes_;
  std::vector<size_t> part_offsets_{0};
  uint32_t shape_;
  size_t slots_;
  size_t element_size_;
  const Chunking chunking_;
  const std::shared_ptr<Device> device_;
  std::mutex mutex_;
  std::condition_variable idle_;

  // Guarded by mutex_:
  size_t running_ = 0;
  size_t stalled_ = 0;
  bool revoked_ = false;
};

}  // namespace ucm
