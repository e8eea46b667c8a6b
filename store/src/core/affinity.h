// How threads and buffers take up the placement of ucm/placement.h.
#pragma once

#include <cstddef>
#include <span>

namespace ucm {

// While it lives, the thread that made it is a store thread.
class ScopedAffinity {
 public:
  ScopedAffinity();
  ScopedAffinity(const ScopedAffinity&) = delete;
  ~ScopedAffinity();
};

// For whole pages that have not been touched yet.
void ApplyNumaPolicy(std::span<std::byte> pages);

}  // namespace ucm
