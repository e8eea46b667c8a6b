#include "stages/posix/capacity/evictor.h"

#include <algorithm>
#include <numeric>

namespace ucm::capacity {
namespace {

// These four constants are shares of the limit.
constexpr double kEvictAbove = 0.99;
constexpr double kEvictDownTo = 0.98;
constexpr double kSurveyEvery = 1.0 / 3;
constexpr double kTolerableDrift = 0.02;
// The size of a round: the listings and `stat` calls of a survey, and the files to evict.
constexpr size_t kOperationsPerRound = 4096;
constexpr size_t kFilesPerRound = 8192;
// The first round has to guess. With this guess, it lists 64 directories.
constexpr size_t kAssumedChunksPerDirectory = 63;
// An expired file is already a miss, so a sweep only frees space, and sweeps can be rare.
constexpr int kSweepsPerAge = 4;
constexpr Clock::duration kShortestSweepPause = std::chrono::seconds(1);
constexpr Clock::duration kFirstSweepBy = std::chrono::minutes(1);
// While other files can be evicted, those that could not be removed are tried again only this
// often.
constexpr Clock::duration kRetryFailuresAfter = std::chrono::hours(1);

}  // namespace

Evictor::Evictor(StoredFiles& files, Ledger& ledger, const Timing& timing, ReadTallies tallied,
                 std::function<void()> on_progress)
    : files_(files),
      ledger_(ledger),
      timing_(timing),
      tallied_(std::move(tallied)),
      on_progress_(std::move(on_progress)),
      spot_check_(files, ledger),
      order_(kFans),
      chunks_per_directory_(kAssumedChunksPerDirectory) {
  std::iota(order_.begin(), order_.end(), 0);
}

void Evictor::Run() {
  std::unique_lock lock(mutex_);
  for (bool is_busy = false;;) {
    changed_.wait(lock, [&] { return is_busy || has_news_ || is_stopped_; });
    if (is_stopped_) return;
    has_news_ = false;
    const Orders orders = orders_;
    lock.unlock();
    if (surveyed_ == kFans) StartSurveyIfDue(orders);
    if (surveyed_ < kFans) ContinueSurvey();
    // A writer's tally lags behind its files, so a write just after the survey counts too.
    had_writes_during_survey_ |=
        !orders.is_quiet && surveyed_at_ && Clock::now() - *surveyed_at_ < timing_.lease_timeout;
    is_busy = (orders.limit_bytes && Evict(*orders.limit_bytes)) || surveyed_ < kFans;
    lock.lock();
  }
}

void Evictor::Stop() {
  files_.Abort();
  std::lock_guard lock(mutex_);
  is_stopped_ = true;
  changed_.notify_one();
}

void Evictor::Give(const Orders& orders) {
  std::lock_guard lock(mutex_);
  orders_ = orders;
  has_news_ = true;
  changed_.notify_one();
}

void Evictor::StartSurveyIfDue(const Orders& orders) {
  const auto now = Clock::now();
  if (orders.max_age > Clock::duration::zero()) {
    const auto pause = std::max(orders.max_age / kSweepsPerAge, kShortestSweepPause);
    if (now >= (swept_at_ ? *swept_at_ + pause : started_at_ + std::min(pause, kFirstSweepBy))) {
      return StartSurvey(WallTimeNs() - std::chrono::nanoseconds(orders.max_age).count());
    }
  }
  if (!orders.limit_bytes) return;
  // A survey cannot tell which of the files that were tallied meanwhile it has seen. So it is
  // repeated once the store is quiet.
  if (!surveyed_at_ || now - *surveyed_at_ > names::kAbandonedAfter ||
      tallied_(false) - tallied_at_survey_ > kSurveyEvery * *orders.limit_bytes ||
      (had_writes_during_survey_ && orders.is_quiet)) {
    return StartSurvey();
  }
  if (now - checked_at_ < timing_.rest) return;
  checked_at_ = now;
  if (spot_check_.FindsDrift(tallied_(false), kTolerableDrift * *orders.limit_bytes)) {
    ledger_.Forget();
    StartSurvey();
  }
}

void Evictor::StartSurvey(std::optional<int64_t> expire_before_ns) {
  std::ranges::shuffle(order_, std::minstd_rand(std::random_device()()));
  if (const auto now = Clock::now(); now - failures_forgotten_at_ > kRetryFailuresAfter) {
    ledger_.ForgetFailures();
    failures_forgotten_at_ = now;
  }
  surveyed_ = 0;
  expire_before_ns_ = expire_before_ns;
  tallied_at_survey_ = tallied_(false);
  racing_bytes_ = 0;
  has_freed_ = had_writes_during_survey_ = false;
}

void Evictor::ContinueSurvey() {
  const double tallied_before = tallied_(false);
  files_.FindDirectories();
  const size_t first = surveyed_;
  size_t directories = 0;
  while (surveyed_ < kFans && directories * (1 + chunks_per_directory_) < kOperationsPerRound) {
    directories += files_.DirectoriesIn(order_[surveyed_++]);
  }
  const size_t chunks = Record({&order_[first], surveyed_ - first}, expire_before_ns_);
  racing_bytes_ += (tallied_(true) - tallied_before) * double(surveyed_ - first) / kFans;
  if (directories > 0) chunks_per_directory_ = chunks / directories;
  checked_at_ = *(surveyed_at_ = Clock::now());
  if (surveyed_ < kFans) return;
  ledger_.EndSurvey(racing_bytes_);
  spot_check_.Reset();
  if (expire_before_ns_) swept_at_ = surveyed_at_;
}

// This process's unfinished files count as seen. Too low a size does less harm than too high a one,
// which would evict files for nothing.
size_t Evictor::Record(std::span<const size_t> fans, std::optional<int64_t> expire_before_ns) {
  std::vector<FanSurvey> surveys = files_.Survey(fans, expire_before_ns);
  size_t chunks = 0;
  for (const FanSurvey& survey : surveys) chunks += survey.candidates.size();
  ledger_.Record(std::move(surveys), tallied_(true));
  on_progress_();
  return chunks;
}

bool Evictor::Evict(double limit_bytes) {
  if (ledger_.Excess(kEvictAbove * limit_bytes, tallied_(false)) <= 0) return is_blocked_ = false;
  if (std::vector<size_t> fans = ledger_.FansToRefill(); !fans.empty()) {
    fans.resize(std::min(fans.size(), kOperationsPerRound / (1 + chunks_per_directory_) + 1));
    Record(fans, {});
    return true;
  }
  const double excess = ledger_.Excess(kEvictDownTo * limit_bytes, tallied_(false));
  const std::vector<Candidate> oldest = ledger_.TakeOldest(excess, kFilesPerRound);
  if (oldest.empty()) {
    if (excess > 0 && surveyed_ == kFans) OnOutOfCandidates();
    return false;
  }
  const std::vector<Eviction> evictions = files_.Evict(oldest);
  ledger_.Settle(evictions);
  if (std::ranges::any_of(evictions, &Eviction::gone_shards)) {
    has_freed_ = true;
    is_blocked_ = was_fruitless_ = false;
  }
  on_progress_();
  return true;
}

// Files that were written since the survey may be removable, so they get one more survey before the
// store counts as blocked. If nothing has changed, a survey would find the same files, so it waits.
void Evictor::OnOutOfCandidates() {
  const bool has_grown = tallied_(false) > tallied_at_survey_;
  const bool is_fruitless = !has_freed_ && ledger_.HasFailures();
  const bool is_blocked = is_fruitless && (was_fruitless_ || !has_grown);
  was_fruitless_ = is_fruitless;
  if (is_blocked_.exchange(is_blocked) != is_blocked) on_progress_();
  if (has_freed_ || has_grown || Clock::now() - *surveyed_at_ > timing_.short_period) {
    ledger_.ForgetFailures();
    StartSurvey();
  }
}

}  // namespace ucm::capacity
