// Scatter/gather over a chunk that lies in several segments of a stage's memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace ucm {

using Segment = std::span<std::byte>;

// Walks forward over a list of segments as if they were one contiguous buffer.
class SegmentCursor {
 public:
  explicit SegmentCursor(std::span<const Segment> segments) : segments_(segments) {}

  // Calls `visit` with each segment's share of the `size` bytes at `offset`. REQUIRES: `offset` is
  // not before the end of the previous call's bytes.
  template <typename Visit>
  void ForEachShare(size_t offset, size_t size, Visit visit) {
    while (size > 0) {
      for (; offset >= passed_ + segments_.front().size(); segments_ = segments_.subspan(1)) {
        passed_ += segments_.front().size();
      }
      const Segment rest = segments_.front().subspan(offset - passed_);
      const Segment share = rest.first(std::min(size, rest.size()));
      visit(share);
      offset += share.size();
      size -= share.size();
    }
  }

 private:
  std::span<const Segment> segments_;
  size_t passed_ = 0;  // The bytes before the first of `segments_`.
};

}  // namespace ucm
