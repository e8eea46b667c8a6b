#include "buffer_pool.h"

#include <algorithm>
#include <chrono>
#include <new>

#include "block_file.h"

namespace ucm {
namespace {

// Tasks expire without telling anyone, so a waiter has to look.
constexpr std::chrono::milliseconds kRecheck{20};

void Free(std::span<std::byte> bytes) {
  ::operator delete(bytes.data(), std::align_val_t{kAlignment});
}

}  // namespace

BufferPool::~BufferPool() { std::ranges::for_each(idle_, Free); }

BufferPool::Buffer BufferPool::Acquire(size_t size, const std::function<bool()>& wanted) {
  while (wanted()) {
    std::unique_lock lock(mutex_);
    const auto fits = [&] { return lent_bytes_ == 0 || lent_bytes_ + size <= budget_; };
    if (!returned_.wait_for(lock, kRecheck, fits)) continue;
    const auto bytes = Take(size);
    lock.unlock();
    return Buffer(new std::span(bytes), [this](const std::span<std::byte>* lent) {
      Return(*lent);
      delete lent;
    });
  }
  return nullptr;
}

std::span<std::byte> BufferPool::Take(size_t size) {
  // The latest return is the likeliest to be in the CPU's cache.
  const auto match =
      std::find_if(idle_.rbegin(), idle_.rend(), [&](auto idle) { return idle.size() == size; });
  std::span<std::byte> bytes;
  if (match != idle_.rend()) {
    bytes = *match;
    idle_.erase(std::next(match).base());
    idle_bytes_ -= size;
  } else {
    for (; !idle_.empty() && lent_bytes_ + idle_bytes_ + size > budget_; idle_.pop_back()) {
      idle_bytes_ -= idle_.back().size();
      Free(idle_.back());
    }
    bytes = {static_cast<std::byte*>(::operator new(size, std::align_val_t{kAlignment})), size};
  }
  lent_bytes_ += size;
  return bytes;
}

void BufferPool::Return(std::span<std::byte> bytes) {
  std::lock_guard lock(mutex_);
  idle_.push_back(bytes);
  idle_bytes_ += bytes.size();
  lent_bytes_ -= bytes.size();
  returned_.notify_one();
}

}  // namespace ucm
