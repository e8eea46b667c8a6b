// Turns uses of blocks into modification times, at a rate that a shared file system can bear.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "ucm/file_system.h"
#include "ucm/stage.h"

namespace ucm {

// The time of a use is rounded down to a step. So a file is touched at most once in each step, and
// all blocks of a chain move together. The step is at most a minute, and at most 1/32 of both
// `max_age` and the oldest block's age. Thread-safe.
class Recency {
 public:
  explicit Recency(std::chrono::nanoseconds max_age = {})
      : max_age_(max_age.count()),
        longest_step_(max_age_ ? std::clamp<int64_t>(max_age_ / 32, 1, kLongestStep)
                               : kLongestStep) {}

  bool Expires() const { return max_age_ > 0; }
  bool HasExpired(int64_t time_ns) const { return Expires() && time_ns < WallTimeNs() - max_age_; }

  int64_t TimeOf(Use use) const {
    const auto step = std::clamp<int64_t>((use.time_ns - oldest_) / 32, 1, longest_step_);
    use.time_ns -= use.time_ns % static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(step)));
    return use.EvictionTime();
  }

  // Returns the time to set on the block's file, or nothing if this process has already set one
  // that is at least as late.
  std::optional<int64_t> TimeToSet(const Address& address, Use use) {
    const int64_t time = TimeOf(use);
    std::lock_guard lock(mutex_);
    if (last_set_.size() >= kRemembered) last_set_.clear();
    const auto [entry, is_new] = last_set_.try_emplace(address, time);
    if (!is_new && entry->second >= time) return std::nullopt;
    return entry->second = time;
  }

  void NoteOldest(int64_t time_ns) { oldest_ = time_ns; }

 private:
  static constexpr int64_t kLongestStep = 60'000'000'000;
  static constexpr size_t kRemembered = 1 << 17;

  const int64_t max_age_, longest_step_;
  std::atomic<int64_t> oldest_ = WallTimeNs();
  std::mutex mutex_;

  // Guarded by mutex_:
  std::unordered_map<Address, int64_t, AddressHash> last_set_;
};

}  // namespace ucm
