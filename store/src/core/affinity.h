// Applies the settings of ucm/placement.h to new threads and new buffers.
#pragma once

#include <cstddef>
#include <span>

namespace ucm {

// Registers the current thread as a store thread for the lifetime of this object, so that the CPU
// affinity from PlaceThreads() applies to it.
class ScopedAffinity {
 public:
  ScopedAffinity();
  ScopedAffinity(const ScopedAffinity&) = delete;
  ~ScopedAffinity();
};

// Applies the NUMA node from PlaceBuffers(). REQUIRES: whole pages that have not been touched yet.
void ApplyNumaPolicy(std::span<std::byte> pages);

}  // namespace ucm
