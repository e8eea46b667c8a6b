// The store's own aligned buffers, within a budget.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "core/anonymous_mapping.h"
#include "stages/segment.h"
#include "ucm/device.h"

namespace ucm {

// Buffers are cut from memory that is mapped and pinned once: allocating or freeing pinned memory
// while the engine runs can stall a whole GPU. Thread-safe. Must outlive its buffers.
class BufferPool {
 public:
  // Returns to the pool with its last reference. Holds whatever its last user left in it.
  using Buffer = std::shared_ptr<const std::span<std::byte>>;

  // Room for `size` bytes that need not be contiguous. Its last piece may have some to spare.
  struct SegmentList {
    size_t size;
    std::vector<Segment> segments;
  };
  using ScatteredBuffer = std::shared_ptr<const SegmentList>;

  // Is given new memory before anything else has it, and may throw.
  using Adopt = std::function<void(std::span<std::byte>)>;

  explicit BufferPool(size_t budget, Adopt adopt = {})
      : budget_(budget), adopt_(std::move(adopt)) {}

  // Makes the pool ready for buffers of `size`, even if one alone is over the budget, and for
  // copies by `device`. Throws what Pages and `adopt` throw.
  void Prepare(size_t size, const std::shared_ptr<Device>& device);

  // Waits for room for as long as the buffer is `wanted`, and then returns null.
  Buffer Acquire(size_t size, const std::function<bool()>& wanted);
  // Null if there is no room within `patience`.
  Buffer TryAcquire(size_t size, Clock::duration timeout);
  // Needs only that many free bytes, wherever they lie, and is one piece if a gap is large enough.
  ScatteredBuffer TryAcquireScattered(size_t size, Clock::duration timeout);

 private:
  struct Arena {
    Arena(size_t size, const Adopt& adopt)
        : pages(std::make_shared<AnonymousMapping>(size)), free{{0, size}} {
      if (adopt) adopt(pages->bytes());
    }

    std::shared_ptr<AnonymousMapping> pages;
    std::map<size_t, size_t> free;  // size by offset; no two are adjacent
    std::map<Device*, std::shared_ptr<void>> pins;
  };

  using Gap = std::map<size_t, size_t>::iterator;

  template <typename Take>
  auto Await(Clock::duration timeout, Take take);
  Buffer TryTake(size_t size);
  ScatteredBuffer TryTakeSegments(size_t size);
  Segment Cut(Arena& arena, Gap gap, size_t size);
  void Return(std::span<const Segment> segments);

  const size_t budget_;
  const Adopt adopt_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::shared_ptr<Device>> devices_;
  std::deque<Arena> arenas_;  // ever larger
  size_t free_bytes_ = 0;
  size_t min_segment_size_ = SIZE_MAX;
};

}  // namespace ucm
