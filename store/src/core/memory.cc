#include "ucm/memory.h"

#include <limits>
#include <mutex>
#include <stdexcept>

#include "format/codec.h"
#include "format/crc32c.h"

namespace ucm {
namespace {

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

Memory::Memory(std::shared_ptr<Device> device, const std::vector<std::vector<Fragment>>& parts,
               size_t slots, size_t element_size)
    : slots_(slots), element_size_(element_size), device_(std::move(device)) {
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
  shape_ = Crc32c(std::as_bytes(std::span(part_sizes_)));
}

void Memory::AppendRuns(size_t slot, PartRange parts, std::byte* buffer,
                        std::vector<Device::Run>& runs) const {
  const size_t first = runs.size();
  size_t last_stride = 0;
  for (size_t part = parts.first; part < parts.end; ++part) {
    for (const Fragment& fragment : parts_[part]) {
      const Device::Run run{fragment.address + slot * fragment.stride, buffer, fragment.size};
      buffer += run.size;
      // In some layouts each layer's page directly follows the previous layer's, so a whole block
      // is one run. Equal strides show that the two fragments interleave, and therefore lie in one
      // allocation.
      if (runs.size() > first && runs.back().engine + runs.back().size == run.engine &&
          slots_ > 1 && fragment.stride == last_stride) {
        runs.back().size += run.size;
      } else {
        runs.push_back(run);
      }
      last_stride = fragment.stride;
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
