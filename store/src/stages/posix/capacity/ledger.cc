#include "stages/posix/capacity/ledger.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <queue>

namespace ucm::capacity {
namespace {

// A sample of this many chunks estimates the size to within about 2%, which is enough to start
// evicting from the sample itself. On a full disk, every save waits for that.
constexpr size_t kSampleChunks = 2048;
constexpr size_t kPreciseSampleChunks = 8192;
// During the first survey, only the surveyed fans can be evicted from. If the whole store is more
// than 1% too large, they lose extra files in place of the other fans. Each still keeps at least
// three quarters of its equal part of the limit.
constexpr double kEvictExtraAbove = 1.01;
constexpr double kMostExtraShare = 0.25;
// This bounds the ledger to 20 MB, whatever the size of the store.
constexpr size_t kCandidatesPerFan = 48;

}  // namespace

void Ledger::Forget() {
  std::lock_guard lock(mutex_);
  fans_.assign(kFans, {});
  recorded_fans_ = sample_chunks_ = 0;
  sample_bytes_ = 0;
}

void Ledger::Record(std::vector<FanSurvey> surveys, double tallied) {
  std::lock_guard lock(mutex_);
  const bool is_first_survey = recorded_fans_ < kFans;
  if (recorded_fans_ == 0) first_tallied_ = tallied;
  for (auto& [number, candidates] : surveys) {
    Fan fan{true, false, {}, {}, tallied, {}};
    for (const Candidate& candidate : candidates) {
      fan.files[candidate.format()] += std::popcount(candidate.shards);
      fan.bytes[candidate.format()] += double(candidate.bytes);
    }
    if (!fans_[number].is_recorded) {
      ++recorded_fans_;
      sample_chunks_ += candidates.size();
      sample_bytes_ += fan.BaseBytes();
    }
    if (const std::optional<Candidate>& failed = last_failed_[number]) {
      std::erase_if(candidates, [&](const Candidate& each) { return each <= *failed; });
    }
    fan.has_more = candidates.size() > kCandidatesPerFan;
    std::ranges::sort(candidates, std::greater());
    fan.candidates.assign(candidates.end() - std::min(candidates.size(), kCandidatesPerFan),
                          candidates.end());
    fans_[number] = std::move(fan);
  }
  if (!is_first_survey || !HasEnoughSample()) return;
  // Nothing has been evicted from the other fans, so they are like the sample as it was found.
  const double other_fans = double(kFans - recorded_fans_);
  base_bytes_ = RecordedBaseBytes() + other_fans * sample_bytes_ / double(recorded_fans_);
  is_measured_ = true;
}

// A later survey corrects the size only at its end. A tally does not say in which fans its files
// are, so a part of a survey cannot tell a wrong size from files that fell unevenly on the fans.
void Ledger::EndSurvey(double racing_bytes) {
  std::lock_guard lock(mutex_);
  const double found = RecordedBaseBytes();
  if (base_bytes_ < found || base_bytes_ > found + racing_bytes) base_bytes_ = found;
}

double Ledger::Excess(double size, double tallied) {
  std::lock_guard lock(mutex_);
  if (!HasEnoughSample()) return 0;
  const double used = base_bytes_ + tallied;
  if (recorded_fans_ == kFans) return used - size;
  const double recorded = double(recorded_fans_) / kFans;
  const double excess = RecordedBaseBytes() + (tallied - size) * recorded;
  if (sample_chunks_ < kPreciseSampleChunks) return excess;
  // The other fans grow until the survey reaches them. If it is too slow for that, the recorded
  // ones make up for the growth. That bends the order of eviction, but otherwise saves would be
  // lost.
  const double growth = (tallied - first_tallied_) * (1 - recorded);
  const double most = excess + std::min(growth, kMostExtraShare * size * recorded);
  return std::max(excess, std::min(used - kEvictExtraAbove * size, most));
}

std::vector<Candidate> Ledger::TakeOldest(double bytes, size_t max_files) {
  std::lock_guard lock(mutex_);
  const auto is_newer = [](Fan* a, Fan* b) { return a->candidates.back() > b->candidates.back(); };
  std::priority_queue<Fan*, std::vector<Fan*>, decltype(is_newer)> oldest_first;
  for (Fan& fan : fans_) {
    if (fan.IsExhausted()) return {};
    if (!fan.candidates.empty()) oldest_first.push(&fan);
  }
  std::vector<Candidate> taken;
  for (size_t files = 0; bytes > 0 && files < max_files && !oldest_first.empty();) {
    Fan* fan = oldest_first.top();
    oldest_first.pop();
    taken.push_back(fan->candidates.back());
    fan->candidates.pop_back();
    bytes -= double(taken.back().bytes);
    files += std::popcount(taken.back().shards);
    if (fan->IsExhausted()) break;
    if (!fan->candidates.empty()) oldest_first.push(fan);
  }
  return taken;
}

void Ledger::Settle(const std::vector<Eviction>& evictions) {
  std::lock_guard lock(mutex_);
  for (auto [candidate, gone_shards, used_at_ns, has_failed] : evictions) {
    Fan& fan = fans_[candidate.fan()];
    const uint64_t gone_bytes =
        candidate.bytes * std::popcount(gone_shards) / std::popcount(candidate.shards);
    fan.files[candidate.format()] -= std::popcount(gone_shards);
    fan.bytes[candidate.format()] -= double(gone_bytes);
    base_bytes_ -= double(gone_bytes);
    if (auto& failed = last_failed_[candidate.fan()]; has_failed && failed < candidate) {
      failed = candidate;
    }
    if (!used_at_ns) continue;
    // Beyond its last candidate, the fan may have older chunks than this one.
    if (fan.has_more && (fan.candidates.empty() || *used_at_ns > fan.candidates.front().time_ns))
      continue;
    candidate.time_ns = *used_at_ns;
    candidate.shards &= ~gone_shards;
    candidate.bytes -= gone_bytes;
    fan.candidates.insert(std::ranges::upper_bound(fan.candidates, candidate, std::greater()),
                          candidate);
  }
}

bool Ledger::HasFailures() {
  std::lock_guard lock(mutex_);
  return std::ranges::any_of(last_failed_, [](const auto& failed) { return failed.has_value(); });
}

void Ledger::ForgetFailures() {
  std::lock_guard lock(mutex_);
  last_failed_.assign(kFans, std::nullopt);
}

// Fans run low at about the same time, so many are refilled at once, which spares rounds.
std::vector<size_t> Ledger::FansToRefill() {
  std::lock_guard lock(mutex_);
  if (std::ranges::none_of(fans_, &Fan::IsExhausted)) return {};
  const auto left = [&](size_t fan) { return fans_[fan].candidates.size(); };
  std::vector<size_t> low;
  for (size_t fan = 0; fan < kFans; ++fan) {
    if (fans_[fan].has_more && left(fan) <= kCandidatesPerFan / 3) low.push_back(fan);
  }
  std::ranges::sort(low, {}, left);
  return low;
}

double Ledger::UsedBytes(double tallied) {
  std::lock_guard lock(mutex_);
  return std::max(base_bytes_ + tallied, 0.0);
}

bool Ledger::IsMeasured() {
  std::lock_guard lock(mutex_);
  return is_measured_;
}

std::optional<int64_t> Ledger::Cutoff() {
  std::lock_guard lock(mutex_);
  std::optional<int64_t> cutoff;
  for (const Fan& fan : fans_) {
    if (fan.candidates.empty()) continue;
    cutoff = std::min(cutoff.value_or(INT64_MAX), fan.candidates.back().time_ns);
  }
  return cutoff;
}

PerFormat Ledger::MeanFileBytes() {
  std::lock_guard lock(mutex_);
  PerFormat mean{};
  for (size_t format = 0; format < mean.size(); ++format) {
    double files = 0, bytes = 0;
    for (const Fan& fan : fans_) files += fan.files[format], bytes += fan.bytes[format];
    if (files > 0) mean[format] = bytes / files;
  }
  return mean;
}

std::pair<PerFormat, double> Ledger::FilesIn(size_t fan) {
  std::lock_guard lock(mutex_);
  return {fans_[fan].files, fans_[fan].tallied};
}

bool Ledger::HasEnoughSample() const {
  return recorded_fans_ == kFans || sample_chunks_ >= kSampleChunks;
}

double Ledger::RecordedBaseBytes() const {
  double bytes = 0;
  for (const Fan& fan : fans_) bytes += fan.BaseBytes();
  return bytes;
}

}  // namespace ucm::capacity
