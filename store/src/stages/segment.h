// A block's bytes, lying in several places of a stage's memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace ucm {

using Piece = std::span<std::byte>;

// Goes through pieces as if they lay back to back.
class PieceCursor {
 public:
  explicit PieceCursor(std::span<const Piece> pieces) : pieces_(pieces) {}

  // Passes the next `size` bytes to `visit`, in one call for each piece that has some of them.
  template <typename Visit>
  void Advance(size_t size, Visit visit) {
    while (size > 0) {
      const Piece rest = pieces_.front().subspan(offset_);
      const Piece some = rest.first(std::min(size, rest.size()));
      visit(some);
      size -= some.size();
      offset_ += some.size();
      if (some.size() == rest.size()) {
        pieces_ = pieces_.subspan(1);
        offset_ = 0;
      }
    }
  }

 private:
  std::span<const Piece> pieces_;
  size_t offset_ = 0;  // in the first piece
};

}  // namespace ucm
