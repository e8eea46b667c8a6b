// How threads and buffers take up the placement of ucm/placement.h.
#pragma once

#include <cstddef>
#include <span>

namespace ucm {

// While it lives, the thread that made it is a store thread.
class PlacedThread {
 public:
  PlacedThread();
  PlacedThread(const PlacedThread&) = delete;
  ~PlacedThread();
};

// For whole pages that have not been touched yet.
void PlacePages(std::span<std::byte> pages);

}  // namespace ucm
