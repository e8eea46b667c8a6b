// A block's bytes, lying in several places of a stage's memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace ucm {

using Segment = std::span<std::byte>;

// Goes through pieces as if they lay back to back.
class SegmentCursor {
 public:
  explicit SegmentCursor(std::span<const Segment> segments) : segments_(segments) {}

  // Passes the next `size` bytes to `visit`, in one call for each piece that has some of them.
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
  size_t offset_ = 0;  // in the first piece
};

}  // namespace ucm
