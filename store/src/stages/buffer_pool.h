// An allocator for a stage's aligned host buffers, within a budget.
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

// Buffers are carved from arenas that are mapped and pinned once, because allocating or freeing
// pinned memory while the engine runs can stall the whole GPU. Thread-safe. The pool must outlive
// its buffers.
class BufferPool {
 public:
  // A contiguous buffer, which returns to the pool when its last reference goes. A new buffer is
  // not zeroed.
  using Buffer = std::shared_ptr<const std::span<std::byte>>;

  // Room for `size` bytes that need not be contiguous. The last segment may be larger than it has
  // to be.
  struct SegmentList {
    size_t size;
    std::vector<Segment> segments;
  };
  using ScatteredBuffer = std::shared_ptr<const SegmentList>;

  // A callback that receives each new arena before anything else uses it. It may throw.
  using Adopt = std::function<void(std::span<std::byte>)>;

  explicit BufferPool(size_t budget, Adopt adopt = {})
      : budget_(budget), adopt_(std::move(adopt)) {}

  // Makes the pool ready for buffers of `size`, even if one such buffer exceeds the budget, and
  // pins the pool for `device`. Throws std::bad_alloc, or whatever `adopt` throws.
  void Prepare(size_t size, const std::shared_ptr<Device>& device);
  // A request for more than this would never be served.
  size_t LargestBuffer();

  // Waits for a buffer. Returns null once `wanted` is false.
  Buffer Acquire(size_t size, const std::function<bool()>& wanted);
  // Returns null if no buffer becomes free within `timeout`.
  Buffer TryAcquire(size_t size, Clock::duration timeout);
  // Like TryAcquire(), but needs only `size` free bytes in total. The result is a single segment if
  // any gap is large enough.
  ScatteredBuffer TryAcquireScattered(size_t size, Clock::duration timeout);

 private:
  struct Arena {
    Arena(size_t size, const Adopt& adopt)
        : pages(std::make_shared<AnonymousMapping>(size)), free{{0, size}} {
      if (adopt) adopt(pages->bytes());
    }

    std::shared_ptr<AnonymousMapping> pages;
    // The size of each gap, by its offset. Adjacent gaps are merged.
    std::map<size_t, size_t> free;
    std::map<Device*, std::shared_ptr<void>> pins;
  };

  using Gap = std::map<size_t, size_t>::iterator;

  template <typename Take>
  auto Await(Clock::duration timeout, Take take);
  // These three methods require mutex_.
  Buffer TryTake(size_t size);
  ScatteredBuffer TryTakeSegments(size_t size);
  Segment Cut(Arena& arena, Gap gap, size_t size);
  void Return(std::span<const Segment> segments);

  const size_t budget_;
  const Adopt adopt_;
  std::mutex mutex_;
  std::condition_variable returned_;

  // Guarded by mutex_:
  std::vector<std::shared_ptr<Device>> devices_;
  std::deque<Arena> arenas_;  // Each arena is larger than the previous one.
  size_t free_bytes_ = 0;
  size_t min_segment_size_ = SIZE_MAX;
};

}  // namespace ucm
