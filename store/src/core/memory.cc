#include "ucm/memory.h"

#include <limits>
#include <mutex>
#include <stdexcept>

#include "format/codec.h"
#include "format/crc32c.h"

namespace ucm {
namespace {

constexpr size_t kLargestChunk = size_t{1} << 40;
constexpr size_t kLargestLayout = 1 << 20;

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

void Validate(const Chunking& chunking, size_t block_size) {
  if (chunking.blocks == 0 || chunking.blocks > UINT32_MAX ||
      block_size > kLargestChunk / chunking.blocks) {
    throw std::invalid_argument("a chunk has at least one block and at most 1 TiB, but not " +
                                std::to_string(chunking.blocks) + " blocks of " +
                                std::to_string(block_size) + " bytes");
  }
  if (chunking.block_tokens > UINT32_MAX) throw std::invalid_argument("block_tokens is too large");
  if (chunking.layout.size() > kLargestLayout) {
    throw std::invalid_argument("a layout has at most 1 MiB of text");
  }
}

}  // namespace

Memory::Memory(std::shared_ptr<Device> device, const std::vector<std::vector<Fragment>>& parts,
               size_t slots, size_t element_size, Chunking chunking)
    : slots_(slots),
      element_size_(element_size),
      chunking_(std::move(chunking)),
      device_(std::move(device)) {
  if (slots == 0 || parts.empty()) throw std::invalid_argument("memory needs a slot and a part");
  if (!codec::Supports(element_size)) throw std::invalid_argument("an element has 1, 2 or 4 bytes");
  for (const auto& fragments : parts) {
    if (fragments.empty()) throw std::invalid_argument("a part has no fragments");
    auto& merged = parts_.emplace_back();
    size_t& size = part_sizes_.emplace_back(0);
    for (const Fragment& fragment : fragments) {
      size += fragment.size;
      // Adjacent fragments with equal strides are merged, so that they take one copy.
      if (!merged.empty() && merged.back().stride == fragment.stride &&
          merged.back().address + merged.back().size == fragment.address) {
        merged.back().size += fragment.size;
      } else {
        merged.push_back(fragment);
      }
      Validate(merged.back(), slots);
    }
    part_offsets_.push_back(part_offsets_.back() + size);
  }
  Validate(chunking_, block_size());
  shape_ = Crc32c(std::as_bytes(std::span(part_sizes_)));
}

void Memory::AppendRuns(std::span<const size_t> slots, PartRange parts, Pages buffer,
                        std::vector<Device::Run>& runs) const {
  const Fragment* last_fragment = nullptr;
  size_t last_slot = 0;
  // A run cannot span two of a GPU's allocations, even if they touch. A fragment's slots lie in one
  // allocation. So do two fragments of one slot that touch and have equal strides, because they
  // interleave, as when each layer's page directly follows the previous layer's.
  const auto shares_allocation = [&](const Fragment& fragment, size_t slot) {
    return last_fragment == &fragment || (last_fragment && last_slot == slot && slots_ > 1 &&
                                          last_fragment->stride == fragment.stride);
  };
  for (size_t part = parts.first; part < parts.end; ++part) {
    std::byte* at = buffer.data + PartsSize({parts.first, part}) * buffer.blocks +
                    part_sizes_[part] * buffer.skipped;
    for (const size_t slot : slots) {
      for (const Fragment& fragment : parts_[part]) {
        const uintptr_t engine = fragment.address + slot * fragment.stride;
        if (shares_allocation(fragment, slot) && runs.back().engine + runs.back().size == engine &&
            runs.back().buffer + runs.back().size == at) {
          runs.back().size += fragment.size;
        } else {
          runs.push_back({engine, at, fragment.size});
        }
        at += fragment.size;
        last_fragment = &fragment;
        last_slot = slot;
      }
    }
  }
}

Status Memory::BeginCopy() {
  std::lock_guard lock(mutex_);
  if (revoked_) return {Outcome::kFailed, "the KV memory has been freed"};
  ++running_;
  return {};
}

void Memory::StallCopy() {
  std::lock_guard lock(mutex_);
  ++stalled_;
  if (--running_ == 0) idle_.notify_all();
}

void Memory::EndCopy(bool stalled) {
  std::lock_guard lock(mutex_);
  if (--(stalled ? stalled_ : running_) == 0) idle_.notify_all();
}

bool Memory::Revoke() {
  std::unique_lock lock(mutex_);
  revoked_ = true;
  idle_.wait(lock, [this] { return running_ == 0; });
  return stalled_ == 0;
}

}  // namespace ucm
