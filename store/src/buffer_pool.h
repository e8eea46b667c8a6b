// The store's own aligned buffers, within a budget.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

namespace ucm {

// Thread-safe. Must outlive its buffers.
class BufferPool {
 public:
  // Returns to the pool with its last reference. Holds whatever its last user left in it.
  using Buffer = std::shared_ptr<const std::span<std::byte>>;

  explicit BufferPool(size_t budget) : budget_(budget) {}
  ~BufferPool();

  // Waits for room for as long as the buffer is `wanted`, and then returns null. One buffer is
  // granted even if it alone is over the budget. Throws std::bad_alloc.
  Buffer Acquire(size_t size, const std::function<bool()>& wanted);

 private:
  std::span<std::byte> Take(size_t size);
  void Return(std::span<std::byte> bytes);

  const size_t budget_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::span<std::byte>> idle_;
  size_t lent_bytes_ = 0;
  size_t idle_bytes_ = 0;
};

}  // namespace ucm
