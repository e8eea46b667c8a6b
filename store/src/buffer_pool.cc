#include "buffer_pool.h"

#include <algorithm>
#include <chrono>

#include "block_file.h"

namespace ucm {

void BufferPool::Prepare(size_t size, const std::shared_ptr<Device>& device) {
  std::lock_guard lock(mutex_);
  if (arenas_.empty() || arenas_.back().pages->bytes().size() < size) {
    arenas_.emplace_back(AlignUp(std::max(size, budget_)), adopt_);
  }
  if (std::ranges::count(devices_, device) == 0) devices_.push_back(device);
  for (Arena& arena : arenas_) {
    for (const auto& each : devices_) {
      if (!arena.pins.contains(each.get())) {
        arena.pins.emplace(each.get(), each->Pin(arena.pages->bytes(), arena.pages));
      }
    }
  }
}

BufferPool::Buffer BufferPool::Acquire(size_t size, const std::function<bool()>& wanted) {
  Buffer buffer;
  while (!buffer && wanted()) buffer = TryAcquire(size, kRecheck);
  return buffer;
}

BufferPool::Buffer BufferPool::TryAcquire(size_t size, Clock::duration patience) {
  std::unique_lock lock(mutex_);
  Buffer buffer = TryTake(AlignUp(size));
  if (buffer || patience == Clock::duration::zero()) return buffer;
  returned_.wait_for(lock, patience, [&] { return bool(buffer = TryTake(AlignUp(size))); });
  return buffer;
}

// The lowest address that fits, which is also the likeliest to be in the CPU's cache.
BufferPool::Buffer BufferPool::TryTake(size_t size) {
  for (Arena& arena : arenas_) {
    const auto gap = std::ranges::find_if(arena.free, [&](auto g) { return g.second >= size; });
    if (gap == arena.free.end()) continue;
    const auto [offset, room] = *gap;
    arena.free.erase(gap);
    if (room > size) arena.free.emplace(offset + size, room - size);
    return Buffer(new std::span(arena.pages->bytes().subspan(offset, size)),
                  [this, &arena, at = offset](const std::span<std::byte>* lent) {
                    Return(arena, at, lent->size());
                    delete lent;
                  });
  }
  return nullptr;
}

void BufferPool::Return(Arena& arena, size_t offset, size_t size) {
  std::lock_guard lock(mutex_);
  if (auto after = arena.free.extract(offset + size)) size += after.mapped();
  const auto next = arena.free.lower_bound(offset);
  if (next != arena.free.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
    std::prev(next)->second += size;
  } else {
    arena.free.emplace(offset, size);
  }
  returned_.notify_one();
}

}  // namespace ucm
