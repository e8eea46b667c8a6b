#include "stages/posix/capacity/space_limit.h"

#include <algorithm>
#include <cmath>

namespace ucm::capacity {
namespace {

constexpr double kShareOfReach = 0.95;
constexpr double kShareOfRecent = 0.9;
constexpr double kShareOfPeak = 0.5;

}  // namespace

double SpaceLimit::Update(const Reading& reading) {
  const double size = std::min(reading.used_bytes, reading.capacity_bytes);
  if (reading.time >= recent_until_) {
    recent_bytes_ = 0;
    recent_until_ = reading.time + timing_.short_period;
  }
  recent_bytes_ = std::max(recent_bytes_, size);
  // The peak is forgotten only once the store has been content with less for a long period. So a
  // disk that stays full never takes the other half.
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
// The refusals that follow soon after are taken to have the same cause. But if a disk with room
// refuses again at the same size, that size is a quota, which then holds for a long period.
double SpaceLimit::Reach(const Reading& reading) {
  const double used = reading.used_bytes, reach = used + reading.free_bytes;
  const auto age = [&] { return reading.time - refusal_->time; };
  if (reading.was_refused && (!refusal_ || age() >= timing_.lease_timeout)) {
    const bool is_quota = refusal_ && age() < timing_.long_period && used < kShareOfReach * reach &&
                          std::abs(used - refusal_->used_bytes) < (1 - kShareOfRecent) * used;
    refusal_ = {reading.time, used, is_quota};
  }
  if (!refusal_) return reach;
  refusal_->has_given_way |= used <= kShareOfReach * refusal_->used_bytes;
  const bool holds = refusal_->is_quota ? age() < timing_.long_period
                                        : age() < timing_.lease_timeout && !refusal_->has_given_way;
  return holds ? std::min(reach, refusal_->used_bytes) : reach;
}

}  // namespace ucm::capacity
