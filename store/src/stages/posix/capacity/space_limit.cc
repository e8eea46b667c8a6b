#include "stages/posix/capacity/space_limit.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ucm::capacity {
namespace {

constexpr double kShareOfReach = 0.95;
constexpr double kShareOfRecent = 0.9;
constexpr double kShareOfPeak = 0.5;
// Lack of space never takes a store this far below its peak. A new collector that finds it so small
// drops the peak, since someone has removed the files.
constexpr double kShareIfEmptied = 0.4;

}  // namespace

double SpaceLimit::Update(const Reading& reading) {
  const double size = std::min(reading.used_bytes, reading.capacity_bytes);
  if (reading.time >= recent_until_) {
    recent_bytes_ = 0;
    recent_until_ = reading.time + timing_.short_period;
  }
  recent_bytes_ = std::max(recent_bytes_, size);
  if (std::exchange(is_first_reading_, false) && size < kShareIfEmptied * peak_bytes_) {
    peak_bytes_ = 0;
  }
  // The peak is forgotten after a long period in which the store was smaller, but not at the floor.
  // If time at the floor counted, a disk that stays full would halve the store in every period.
  if (reading.time - peak_at_ > timing_.long_period) peak_bytes_ = 0;
  peak_bytes_ = std::clamp(peak_bytes_, size, reading.capacity_bytes);

  const double fitting = kShareOfReach * Reach(reading);
  const double floor = kShareOfPeak * peak_bytes_;
  is_at_floor_ = fitting <= floor;
  if (is_at_floor_ || size >= kShareOfReach * peak_bytes_) peak_at_ = reading.time;
  const double paced = reading.used_bytes > fitting ? kShareOfRecent * recent_bytes_ : 0;
  return std::min(reading.capacity_bytes, std::max({fitting, paced, floor}));
}

// After a refusal the disk counts as full, whatever it reports, until the store has given way once.
// If that size has proved to be a quota, it holds for a long period.
double SpaceLimit::Reach(const Reading& reading) {
  const double reach = reading.used_bytes + reading.free_bytes;
  if (reading.was_refused) NoteRefusal(reading);
  if (!refusal_ || refusal_->futile_since) return reach;
  if (!refusal_->given_way_at && reading.used_bytes <= kShareOfReach * refusal_->used_bytes) {
    refusal_->given_way_at = reading.time;
  }
  const auto age = reading.time - refusal_->time;
  const bool holds = refusal_->is_quota ? age < timing_.long_period
                                        : age < timing_.lease_timeout && !refusal_->given_way_at;
  return holds ? std::min(reach, refusal_->used_bytes) : reach;
}

// Giving way has helped if the store could grow again before the next refusal. If it could not, the
// fault lies with one writer or one directory, and to evict more would only lose everyone's files.
void SpaceLimit::NoteRefusal(const Reading& reading) {
  const double used = reading.used_bytes;
  const auto now = reading.time;
  const auto quiet_for = now - std::exchange(refused_at_, now);
  if (!refusal_ || quiet_for >= timing_.long_period) {
    refusal_ = {now, used, false};
    return;
  }
  Refusal& last = *refusal_;
  const bool has_regrown = used > kShareOfReach * last.used_bytes;
  if (last.futile_since) {
    if (has_regrown && now - *last.futile_since >= timing_.long_period) last = {now, used, false};
  } else if (!last.given_way_at) {
    last.time = now;
    last.used_bytes = std::max(last.used_bytes, used);
  } else if (now - *last.given_way_at < timing_.lease_timeout) {
    // Tallies come late, so this write may have failed before the eviction.
  } else if (has_regrown) {
    // A disk with room that refuses twice at about the same size has a quota.
    const bool is_quota = used < kShareOfReach * (used + reading.free_bytes) &&
                          std::abs(used - last.used_bytes) < (1 - kShareOfRecent) * used;
    last = {now, used, is_quota};
  } else {
    last.futile_since = now;
  }
}

}  // namespace ucm::capacity
