#include "stages/buffer_pool.h"

#include <algorithm>
#include <chrono>

#include "format/alignment.h"

namespace ucm {
namespace {

// Each segment costs a copy of its own, so no segment is smaller than a sixteenth of the smallest
// buffer. To keep to that, a buffer's last segment can be up to two such sixteenths larger than it
// has to be.
constexpr size_t kMaxSegmentsOfSmallestBuffer = 16;

}  // namespace

void BufferPool::Prepare(size_t size, const std::shared_ptr<Device>& device) {
  std::lock_guard lock(mutex_);
  if (arenas_.empty() || arenas_.back().pages->bytes().size() < size) {
    arenas_.emplace_back(AlignUp(std::max(size, budget_)), adopt_);
    free_bytes_ += arenas_.back().pages->bytes().size();
  }
  min_segment_size_ = std::min(min_segment_size_, AlignUp(size / kMaxSegmentsOfSmallestBuffer));
  if (std::ranges::count(devices_, device) == 0) devices_.push_back(device);
  for (Arena& arena : arenas_) {
    for (const auto& each : devices_) {
      if (!arena.pins.contains(each.get())) {
        arena.pins.emplace(each.get(), each->Pin(arena.pages->bytes(), arena.pages));
      }
    }
  }
}

size_t BufferPool::LargestBuffer() {
  std::lock_guard lock(mutex_);
  return arenas_.empty() ? 0 : arenas_.back().pages->bytes().size();
}

template <typename Take>
auto BufferPool::Await(Clock::duration timeout, Take take) {
  std::unique_lock lock(mutex_);
  auto taken = take();
  if (taken || timeout == Clock::duration::zero()) return taken;
  returned_.wait_for(lock, timeout, [&] { return bool(taken = take()); });
  return taken;
}

BufferPool::Buffer BufferPool::Acquire(size_t size, const std::function<bool()>& wanted) {
  Buffer buffer;
  while (!buffer && wanted()) buffer = TryAcquire(size, kRecheck);
  return buffer;
}

BufferPool::Buffer BufferPool::TryAcquire(size_t size, Clock::duration timeout) {
  return Await(timeout, [&] { return TryTake(AlignUp(size)); });
}

BufferPool::ScatteredBuffer BufferPool::TryAcquireScattered(size_t size, Clock::duration timeout) {
  return Await(timeout, [&] { return TryTakeSegments(AlignUp(size)); });
}

// Allocates first-fit. The lowest address is also the likeliest to be in the CPU's cache.
BufferPool::Buffer BufferPool::TryTake(size_t size) {
  for (Arena& arena : arenas_) {
    const Gap gap = std::ranges::find_if(arena.free, [&](auto g) { return g.second >= size; });
    if (gap == arena.free.end()) continue;
    return Buffer(new Segment(Cut(arena, gap, size)), [this](const Segment* lent) {
      Return({lent, 1});
      delete lent;
    });
  }
  return nullptr;
}

BufferPool::ScatteredBuffer BufferPool::TryTakeSegments(size_t size) {
  if (free_bytes_ < size) return nullptr;
  auto list = std::make_unique<SegmentList>(SegmentList{size, {}});
  size_t left = size;
  // The first pass looks for one gap that holds the whole buffer, and the second takes any gaps.
  for (const size_t least : {size, size_t{0}}) {
    for (Arena& arena : arenas_) {
      while (left > 0) {
        const Gap gap = std::ranges::find_if(arena.free, [&](auto g) { return g.second >= least; });
        if (gap == arena.free.end()) break;
        const size_t wanted = std::max(left, min_segment_size_), room = gap->second;
        list->segments.push_back(
            Cut(arena, gap, room < wanted + min_segment_size_ ? room : wanted));
        left -= std::min(left, list->segments.back().size());
      }
    }
  }
  return ScatteredBuffer(list.release(), [this](const SegmentList* lent) {
    Return(lent->segments);
    delete lent;
  });
}

Segment BufferPool::Cut(Arena& arena, Gap gap, size_t size) {
  const auto [offset, room] = *gap;
  arena.free.erase(gap);
  if (room > size) arena.free.emplace(offset + size, room - size);
  free_bytes_ -= size;
  return arena.pages->bytes().subspan(offset, size);
}

void BufferPool::Return(std::span<const Segment> segments) {
  std::lock_guard lock(mutex_);
  for (const Segment segment : segments) {
    Arena& arena = *std::ranges::find_if(arenas_, [&](const Arena& each) {
      const Segment all = each.pages->bytes();
      return all.data() <= segment.data() && segment.data() < all.data() + all.size();
    });
    const size_t offset = segment.data() - arena.pages->bytes().data();
    size_t size = segment.size();
    free_bytes_ += size;
    if (auto after = arena.free.extract(offset + size)) size += after.mapped();
    const auto next = arena.free.lower_bound(offset);
    if (next != arena.free.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
      std::prev(next)->second += size;
    } else {
      arena.free.emplace(offset, size);
    }
  }
  returned_.notify_one();
}

}  // namespace ucm
