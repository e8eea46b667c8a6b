#include "stages/posix/capacity/allowance.h"

#include <algorithm>

#include "core/size_text.h"

namespace ucm::capacity {
namespace {

// A process that no report has counted assumes that this many are starting with it.
constexpr uint64_t kMostProcesses = 256;
// A tally may be published just after the listing on which the next report is based.
constexpr uint64_t kReportsToCount = 2;

uint64_t MaxRoom(uint64_t capacity_bytes) {
  return static_cast<uint64_t>(kMaxRoom * double(capacity_bytes));
}

}  // namespace

Allowance::Allowance(uint64_t capacity_bytes, const Timing& timing, SaveDelay& delay,
                     std::function<void()> on_demand)
    : capacity_bytes_(capacity_bytes),
      timing_(timing),
      delay_(delay),
      on_demand_(std::move(on_demand)),
      share_bytes_(MaxRoom(capacity_bytes) / 2 / kMostProcesses) {}

Status Allowance::Begin(size_t bytes, const std::function<bool()>& wanted) {
  const auto started = Clock::now();
  std::unique_lock lock(mutex_);
  // After a pause, the collector no longer counts this process among the active ones.
  if (report_ && Outstanding() == 0) share_bytes_ = Share();
  while (!Fits(bytes)) {
    const Status obstacle = Obstacle();
    if (obstacle.outcome == Outcome::kFailed) return obstacle;
    // The saves that queued behind this one are late by as long as it has waited.
    delay_.Explain(obstacle.error, Clock::now() - started + 5 * kRecheck);
    ++state_.waiters;
    lock.unlock();
    on_demand_();
    const bool is_wanted = wanted();
    lock.lock();
    if (is_wanted) changed_.wait_for(lock, kRecheck, [&] { return Fits(bytes); });
    --state_.waiters;
    if (!is_wanted) return {Outcome::kCancelled};
  }
  state_.writing_bytes += bytes;
  return {};
}

void Allowance::End(size_t begun_bytes, size_t stored_bytes, bool was_refused) {
  std::unique_lock lock(mutex_);
  const bool was_idle = state_.written_bytes == state_.counted_bytes;
  state_.writing_bytes -= begun_bytes;
  state_.written_bytes += stored_bytes;
  state_.refusals += was_refused;
  lock.unlock();
  if (stored_bytes < begun_bytes) changed_.notify_all();
  if (was_idle || was_refused) on_demand_();
}

void Allowance::OnTallied(uint64_t written_bytes, uint64_t counter) {
  std::lock_guard lock(mutex_);
  const UncountedTally tally{written_bytes, counter + kReportsToCount, Clock::now()};
  // Tallies that wait for the same report are merged, which bounds the queue while none comes.
  if (!uncounted_.empty() && uncounted_.back().counted_by == tally.counted_by)
    uncounted_.pop_back();
  uncounted_.push_back(tally);
}

void Allowance::OnReport(const Report& report) {
  std::lock_guard lock(mutex_);
  for (UncountedTally& tally : uncounted_) {
    // The counter starts again if someone deletes the lease.
    tally.counted_by = std::min(tally.counted_by, report.counter + kReportsToCount);
  }
  for (; !uncounted_.empty() && uncounted_.front().counted_by <= report.counter;
       uncounted_.pop_front()) {
    Count(uncounted_.front().written_bytes, uncounted_.front().time);
  }
  Take(report);
}

void Allowance::OnOwnReport(const Report& report, uint64_t written_bytes) {
  std::lock_guard lock(mutex_);
  uncounted_.clear();
  Count(written_bytes, Clock::now());
  Take(report);
}

void Allowance::SetTrouble(Status trouble) {
  std::lock_guard lock(mutex_);
  trouble_ = std::move(trouble);
}

Allowance::State Allowance::state() {
  std::lock_guard lock(mutex_);
  return state_;
}

void Allowance::Count(uint64_t written_bytes, Clock::time_point tallied_at) {
  state_.is_known = true;
  if (written_bytes <= state_.counted_bytes) return;
  state_.counted_bytes = written_bytes;
  active_at_ = tallied_at;
}

void Allowance::Take(const Report& report) {
  report_ = report;
  reported_at_ = Clock::now();
  share_bytes_ = Share();
  changed_.notify_all();
}

// The active processes divide one half of the room. The other half is for those that may wake up.
uint64_t Allowance::Share() const {
  const bool is_active = active_at_ && Clock::now() - *active_at_ < timing_.lease_timeout / 2;
  const uint64_t sharers = is_active         ? report_->active_processes
                           : state_.is_known ? report_->processes
                                             : std::max(report_->processes, kMostProcesses);
  const uint64_t room = std::min(report_->room_bytes, MaxRoom(capacity_bytes_));
  return room / 2 / std::max<uint64_t>(sharers, 1);
}

uint64_t Allowance::Outstanding() const {
  return state_.writing_bytes + state_.written_bytes - state_.counted_bytes;
}

// While there is any room, one file may be outstanding even if it is larger than the share.
bool Allowance::Fits(size_t bytes) const {
  return capacity_bytes_ == 0 || Outstanding() + bytes <= share_bytes_ ||
         (Outstanding() == 0 && (!report_ || report_->room_bytes > 0));
}

// Returns why a write does not fit: with kPending if waiting can help, and otherwise with kFailed.
Status Allowance::Obstacle() const {
  if (trouble_.outcome == Outcome::kFailed) return trouble_;
  const bool is_fresh = report_ && Clock::now() - reported_at_ <= timing_.lease_timeout;
  const std::string used = is_fresh ? SizeText(report_->used_bytes) : "";
  const uint64_t obstacle =
      is_fresh && report_->room_bytes == 0 ? report_->obstacle : Report::kNone;
  if (obstacle == Report::kNoSpace) {
    return {Outcome::kFailed, "the disk has no space left, and the store, which holds " + used +
                                  ", gives up no more of its own; free some space"};
  }
  if (obstacle == Report::kCannotEvict) {
    return {Outcome::kFailed, "the store is full at " + used +
                                  ", and the collector cannot remove files; its log says why"};
  }
  std::string cause =
      "there is no fresh report from the collector, and this process has used up its allowance";
  if (is_fresh) {
    cause = "saves are waiting for the collector, with " + used + " stored and a limit of " +
            SizeText(report_->limit_bytes);
  }
  return {Outcome::kPending, trouble_.ok() ? cause : cause + "; " + trouble_.error};
}

}  // namespace ucm::capacity
