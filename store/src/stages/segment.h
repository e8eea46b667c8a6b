// Scatter/gather over a block that lies in several segments of a stage's memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace ucm {

using Segment = std::span<std::byte>;

// Walks over a list of segments as if they were one contiguous buffer.
class SegmentCursor {
 public:
  explicit SegmentCursor(std::span<const Segment> segments) : segments_(segments) {}

  // Advances by `size` bytes, and calls `visit` with each segment's share of them.
  template <typename Visit>
  void Advance(size_t size, Visit visit) {
    while (size > 0) {
      const Segment rest = segments_.front().subspan(offset_);
      const Segment some = rest.first(std::min(size, rest.size()));
      visit(some);
      size -= some.size();
      offset_ += some.size();
      if (some.size() == rest.size()) {
        segments_ = segments_.subspan(1);
        offset_ = 0;
      }
    }
  }

 private:
  std::span<const Segment> segments_;
  size_t offset_ = 0;  // The position within the first segment.
};

}  // namespace ucm
