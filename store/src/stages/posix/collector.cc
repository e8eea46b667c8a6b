#include "stages/posix/collector.h"

#include <random>

#include "core/size_text.h"

namespace ucm {
namespace {

constexpr Clock::duration kFirstBackoff = std::chrono::milliseconds(2);

// Process ids collide between containers, so the id is random. It is never 0, and fits in an int64.
uint64_t NewProcessId() {
  std::random_device random;
  return std::uniform_int_distribution<int64_t>(1)(random);
}

// Returns whether the error means that this process can change nothing in the store, so that it is
// of no use as the collector.
bool IsOutOfReach(int error) { return error == -EROFS || error == kUnmounted || IsGone(error); }

}  // namespace

void Admission::End(const Status& written, size_t stored_bytes) {
  if (!allowance_) return;
  const bool was_refused = written.error_number == ENOSPC || written.error_number == EDQUOT;
  std::exchange(allowance_, nullptr)->End(bytes_, written.ok() ? stored_bytes : 0, was_refused);
}

Collector::Collector(const PosixOptions& options, FileSystem& files, Recency& recency,
                     HealthMonitor& health, Counters& counters)
    : options_(options),
      recency_(recency),
      health_(health),
      counters_(counters),
      id_(NewProcessId()),
      timing_{options.lease_timeout},
      directory_(options.roots, files),
      allowance_(options.capacity_bytes, timing_, counters.save_delay, [this] { Wake(); }),
      lease_(directory_, options.lease_timeout),
      tally_file_(directory_),
      backoff_(kFirstBackoff) {
  counters.capacity_bytes = options.capacity_bytes;
}

std::vector<std::function<void()>> Collector::Loops() {
  if (const capacity::Tally own = OwnTally(); own.capacity_bytes > 0 || own.max_age_ms > 0) {
    return {[this] { RunLease(); }, [this] { RunTerms(); }};
  }
  if (options_.sweeps) return {[this] { WatchForOtherCapacities(); }};
  return {};
}

void Collector::Stop() {
  std::lock_guard lock(mutex_);
  is_stopped_ = true;
  if (term_) term_->evictor().Stop();
  demand_.notify_all();
  term_changed_.notify_all();
}

Admission Collector::Admit(size_t bytes, const std::function<bool()>& wanted) {
  return {allowance_, bytes, allowance_.Begin(bytes, wanted)};
}

void Collector::RunLease() {
  const auto attempt = [this](void (Collector::*step)()) {
    try {
      (this->*step)();
    } catch (const std::bad_alloc&) {
      health_.Notice("collect", "there was not enough memory to keep the store within its limits");
    }
  };
  std::unique_lock lock(mutex_);
  while (!is_stopped_) {
    lock.unlock();
    attempt(&Collector::Tick);
    const auto ticked_at = Clock::now();
    lock.lock();
    // A writer or the evictor can shorten the pause, so it is worked out again after each Wake().
    while (!is_stopped_ &&
           demand_.wait_until(lock, ticked_at + Pause()) != std::cv_status::timeout) {
    }
  }
  lock.unlock();
  attempt(&Collector::Leave);
}

void Collector::RunTerms() {
  std::unique_lock lock(mutex_);
  while (true) {
    term_changed_.wait(lock, [this] { return is_stopped_ || term_; });
    if (is_stopped_) return;
    auto term = term_;
    is_evicting_ = true;
    lock.unlock();
    try {
      term->evictor().Run();
    } catch (const std::bad_alloc&) {
      health_.Notice("collect", "there was not enough memory to keep the store within its limits");
      std::this_thread::sleep_for(timing_.rest);
    }
    term.reset();
    lock.lock();
    is_evicting_ = false;
  }
}

// A process with no limit of its own takes no part, and leaves no file. But if it writes to a store
// that others limit, someone has probably forgotten a setting.
void Collector::WatchForOtherCapacities() {
  for (auto pause = timing_.dead_after; Sleep(pause);
       pause = std::min(2 * pause, timing_.long_period)) {
    if (allowance_.state().written_bytes == 0) continue;
    lease_.Read();
    if (Sleep(timing_.lease_timeout) && lease_.Read()) WarnOfOtherCapacity(*lease_.report());
  }
}

// The tally is published before the lease is read, so that the counter tells which report will have
// counted it.
void Collector::Tick() {
  const uint64_t counted_before = allowance_.state().counted_bytes;
  const capacity::Tally tally = OwnTally();
  const bool has_published = PublishTally(tally);
  is_lease_moving_ = lease_.Read();
  if (has_published) {
    allowance_.OnTallied(tally.written_bytes, lease_.report().value_or(capacity::Report{}).counter);
  }
  if (is_lease_moving_ && lease_.report()->holder != 0 && lease_.report()->holder != id_) {
    const capacity::Report& report = *lease_.report();
    EndTerm();
    // A new collector trusts only the tallies that it has seen change.
    if (!fresh_report_ || fresh_report_->holder != report.holder) tally_due_ = {};
    allowance_.OnReport(report);
    Heed(report);
  }
  const bool may_claim = MayClaim();
  if (IsOutOfReach(tally_error_)) {
    EndTerm();
  } else if (term_ || may_claim) {
    Lead(tally);
  }
  const auto state = allowance_.state();
  const bool is_held_up = state.waiters > 0 && state.counted_bytes == counted_before;
  backoff_ = is_held_up ? std::min(2 * backoff_, timing_.poll) : kFirstBackoff;
}

bool Collector::PublishTally(const capacity::Tally& tally) {
  if (tally_file_.IsPublished(tally) && Clock::now() < tally_due_) return false;
  tally_error_ = tally_file_.Publish(tally);
  if (tally_error_ < 0) {
    Status trouble = Failure("write in", directory_.tallies(), tally_error_);
    if (!IsOutOfReach(tally_error_)) trouble.outcome = Outcome::kPending;
    allowance_.SetTrouble(trouble);
    tally_due_ = {};
    return false;
  }
  allowance_.SetTrouble({});
  tally_due_ = Clock::now() + timing_.heartbeat;
  return true;
}

// Claims or renews the lease. A collector whose evictor hangs lets the lease go stale, since
// another host may be better off.
void Collector::Lead(const capacity::Tally& tally) {
  if (std::lock_guard lock(mutex_); term_ ? term_->IsStuck() : is_evicting_) return;
  // Even a stale report has the peak. Without it, each restart on a full disk would halve the
  // store.
  const uint64_t peak_bytes = std::max(lease_.report().value_or(capacity::Report{}).peak_bytes,
                                       fresh_report_.value_or(capacity::Report{}).peak_bytes);
  const auto term = term_ ? term_
                          : std::make_shared<capacity::Term>(
                                capacity::Term::Context{options_, timing_, directory_, allowance_,
                                                        health_, counters_, [this] { Wake(); }},
                                fresh_report_, peak_bytes);
  capacity::Report report = term->Review(tally);
  report.holder = id_;
  report.counter = (lease_.report().value_or(capacity::Report{}).counter + 1) % INT64_MAX;
  const int result = lease_.Write(report);
  if (result == -EEXIST || IsOutOfReach(result)) {
    tally_due_ = {};  // The next tally shows whether the whole store is out of reach.
    return EndTerm();
  }
  // On a full disk, only eviction can make room for the lease, so the work goes on without it.
  if (result < 0) {
    health_.Notice("lease", Failure("write", directory_.lease(), result).error +
                                "; until that works, each process evicts by itself");
  }
  allowance_.OnOwnReport(report, tally.written_bytes);
  Heed(report);
  if (std::lock_guard lock(mutex_); !std::exchange(term_, term)) term_changed_.notify_one();
  HandOverIfBlocked(report);
}

// A process that has lately been unable to evict leaves a free lease to the others, until even an
// idle one must have seen it. So any number of such processes cannot keep it from a healthy one.
bool Collector::MayClaim() {
  const auto now = Clock::now();
  if (!lease_.IsFree() || term_) {
    free_since_.reset();
    return false;
  }
  if (!free_since_) free_since_ = now;
  return !handed_over_at_ || now - *handed_over_at_ > timing_.long_period ||
         now - *free_since_ > timing_.heartbeat + timing_.lease_timeout;
}

// Another process may have the rights that this one lacks. If none has, each handover costs a
// survey for nothing, so they become rarer.
void Collector::HandOverIfBlocked(const capacity::Report& report) {
  if (report.obstacle != capacity::Report::kCannotEvict) return blocked_since_.reset();
  const auto now = Clock::now();
  if (!blocked_since_) blocked_since_ = now;
  if (report.processes < 2 || now - *blocked_since_ < hand_over_after_) return;
  GiveUpLease();
  handed_over_at_ = now;
  hand_over_after_ = std::min(2 * hand_over_after_, timing_.long_period);
}

// Errors are ignored here, because the others notice a process's end by themselves, only later.
void Collector::Leave() {
  if (!term_) {
    if (tally_error_ == 0)
      std::ignore = tally_file_.Publish({.id = id_, .written_bytes = OwnTally().written_bytes});
    return;
  }
  tally_file_.Remove();
  GiveUpLease();
}

void Collector::GiveUpLease() {
  EndTerm();
  lease_.Read();
  if (capacity::Report report = lease_.report().value_or(capacity::Report{});
      report.holder == id_) {
    report.holder = 0;
    std::ignore = lease_.Write(report);
  }
}

void Collector::EndTerm() {
  blocked_since_.reset();
  std::unique_lock lock(mutex_);
  const auto term = std::exchange(term_, nullptr);
  if (term) term->evictor().Stop();
  lock.unlock();
}

void Collector::Heed(const capacity::Report& report) {
  fresh_report_ = report;
  WarnOfOtherCapacity(report);
  if (!report.measured) return;
  counters_.used_bytes = report.used_bytes;
  // Zero would mean that the limit is unknown.
  const uint64_t limit = std::max<uint64_t>(report.limit_bytes, 1);
  counters_.limit_bytes = limit;
  counters_.disk_limit_bytes = report.limit_bytes < report.capacity_bytes ? limit : 0;
  if (report.cutoff_ns > 0) recency_.NoteOldest(report.cutoff_ns);
}

void Collector::WarnOfOtherCapacity(const capacity::Report& report) {
  const uint64_t own = options_.capacity_bytes;
  const uint64_t other =
      report.capacity_bytes != own ? report.capacity_bytes : report.largest_capacity_bytes;
  if (other == 0 || other == own) return;
  health_.Notice("capacity " + std::to_string(other),
                 "the servers that share " + options_.roots.front() +
                     " disagree on posix_capacity_gb: this one has " +
                     (own > 0 ? SizeText(own) : "no limit") + ", and another has " +
                     SizeText(other) + "; the smallest applies, so give them all the same value");
}

Clock::duration Collector::Pause() {
  const auto state = allowance_.state();
  const bool has_uncounted = state.written_bytes > state.counted_bytes;
  Clock::duration pause = timing_.heartbeat;
  if (term_) {
    pause = has_uncounted ? std::min(term_->pause(), timing_.busy_report) : term_->pause();
  } else if (IsOutOfReach(tally_error_)) {
    if (has_uncounted) pause = timing_.rest;
  } else if (has_uncounted || !state.is_known || !is_lease_moving_ ||
             !tally_file_.IsPublished(OwnTally()) || tally_due_ < Clock::now()) {
    pause = timing_.poll;
  }
  return state.waiters > 0 ? std::min(pause, backoff_) : pause;
}

capacity::Tally Collector::OwnTally() {
  const auto state = allowance_.state();
  const auto max_age = std::chrono::ceil<std::chrono::milliseconds>(options_.max_age);
  return {.id = id_,
          .capacity_bytes = std::min<uint64_t>(options_.capacity_bytes, INT64_MAX),
          .max_age_ms = options_.sweeps ? static_cast<uint64_t>(max_age.count()) : 0,
          .written_bytes = state.written_bytes,
          .refusals = state.refusals};
}

void Collector::Wake() {
  std::lock_guard lock(mutex_);
  demand_.notify_one();
}

bool Collector::Sleep(Clock::duration time) {
  std::unique_lock lock(mutex_);
  return !term_changed_.wait_for(lock, time, [this] { return is_stopped_; });
}

}  // namespace ucm
