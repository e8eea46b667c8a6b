// Decides how large the store may be on a disk that has less room than the capacity.
//
// The store keeps a twentieth of its reach free, where its reach is its own size plus the free
// space. So it gives way as others fill the disk. But eviction may free nothing, as under a
// snapshot, or only feed a runaway writer. So the store shrinks by at most a tenth in a short
// period, and to no less than half of its peak.
#pragma once

#include <cstdint>
#include <optional>

#include "stages/posix/capacity/timing.h"

namespace ucm::capacity {

// Not thread-safe.
class SpaceLimit {
 public:
  struct Reading {
    Clock::time_point time;
    double capacity_bytes, used_bytes, free_bytes;
    // Whether a write has just failed for lack of space. A quota shows in no other way.
    bool was_refused = false;
  };

  // `peak_bytes` is the peak that the previous collector knew.
  SpaceLimit(const Timing& timing, double peak_bytes, Clock::time_point now)
      : timing_(timing), peak_bytes_(peak_bytes), peak_at_(now) {}

  // Returns the size at which to keep the store. It is at most the capacity.
  double Update(const Reading& reading);

  double peak_bytes() const { return peak_bytes_; }
  // Whether the last result was half of the peak, although the disk has no room for that.
  bool is_at_floor() const { return is_at_floor_; }

 private:
  struct Refusal {
    Clock::time_point time;
    double used_bytes;
    bool is_quota;
    std::optional<Clock::time_point> given_way_at{};
    std::optional<Clock::time_point> futile_since{};  // Set if giving way did not help.
  };

  double Reach(const Reading& reading);
  void NoteRefusal(const Reading& reading);

  const Timing& timing_;
  double peak_bytes_;
  Clock::time_point peak_at_;
  double recent_bytes_ = 0;  // The largest size in the current short period.
  Clock::time_point recent_until_;
  std::optional<Refusal> refusal_;  // The latest that the store has given way to.
  Clock::time_point refused_at_;
  bool is_first_reading_ = true;
  bool is_at_floor_ = false;
};

}  // namespace ucm::capacity
