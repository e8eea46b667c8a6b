// Evicts the block that is expected to bring the fewest hits for the time that it would stay.
// None of the constants describes a workload: they bound work and memory, or weigh evidence.
#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "stages/cache/policy/cached_chains.h"
#include "stages/cache/policy/lru_comparison.h"
#include "stages/cache/policy/policy_state.h"
#include "stages/cache/policy/use_history.h"
#include "ucm/cache_policy.h"

namespace ucm {
namespace {

constexpr size_t kSampledVisits = 64;
constexpr Tick kRefitEvery = 1024;
// In uses. A small cache does best by keeping a few blocks for many times as long as LRU would.
constexpr Tick kHistoryPerBlock = 32, kShortestHistory = 1 << 16;
constexpr double kHalfLifeInHistories = 2;
// Of the evidence, after a losing streak. With little of it left, the policy is LRU again.
constexpr double kKeptAfterLosses = 1.0 / 8;

// In place of the kind of a block whose request is yet to use it.
constexpr Kind kAwaited = UINT8_MAX;

class LearnedPolicy final : public CachePolicy {
 public:
  explicit LearnedPolicy(std::shared_ptr<Lessons> lessons) : lessons_(std::move(lessons)) {}

  void Observe(const Partition& partition, std::span<const Hash> hashes, Use use) override {
    if (hashes.empty()) return;
    const Tick length = std::clamp(kHistoryPerBlock * Blocks(), kShortestHistory, kOldestAge);
    history_.Trim(length, full_ ? visits_.blocks() : SIZE_MAX);

    double hits = 0, lru_hits = 0;
    bool unbroken = true;
    for (const auto [index, lru_hit] : history_.Add(partition, hashes, use)) {
      const Visits::Block* block = visits_.Find(Address{hashes[index], partition});
      unbroken &= block && !block->read_ahead;
      hits += unbroken;
      lru_hits += lru_hit;
    }
    const auto earlier = lessons_ ? lessons_->TakeEarlier() : nullptr;
    if (earlier) model_.Add(*earlier);
    if (score_.Record(hits, lru_hits)) {
      Refit(kKeptAfterLosses);
    } else if (const Tick passed = history_.now() - refitted_; passed >= kRefitEvery || earlier) {
      const double kept = std::exp2(-double(passed) / (kHalfLifeInHistories * double(length)));
      score_.Fade(kept);
      Refit(kept);
    }
    chosen_.reset();
  }

  void Keep(const Address& address, Use use) override {
    const Visits::Block* before = visits_.Find(address);
    if (before && before->kind != kAwaited && use.time_ns <= before->visit->id.first) return;
    const UseHistory::Record* record = history_.Find(address);
    const bool awaited = !record || record->time_ns < use.time_ns;
    const bool read_ahead = awaited && (!before || before->read_ahead);
    Visits::Block& block = visits_.Put(address, use, history_.now());
    block.kind = awaited ? kAwaited : record->kind;
    block.read_ahead = read_ahead;
  }

  void Drop(const Address& address) override {
    visits_.Erase(address);
    if (visits_.blocks() == 0) full_ = false;
  }

  std::optional<Address> Victim(const Idle& idle) override {
    if (visits_.blocks() == 0) return std::nullopt;
    full_ = true;
    // A visit's blocks of one kind are worth the same, so one choice serves for them all.
    const Visit* visit = chosen_ ? visits_.Find(chosen_->first) : nullptr;
    if (!visit || visit->tail().second.kind != chosen_->second || !idle(visit->tail().first)) {
      visit = &Choose(idle);
      chosen_.emplace(visit->id, visit->tail().second.kind);
    }
    return idle(visit->tail().first) ? visit->tail().first : OldestIdle(idle);
  }

 private:
  using Visit = Visits::Visit;

  Tick Blocks() const { return static_cast<Tick>(visits_.blocks()); }

  void Refit(double kept) {
    model_.Refit(refitted_ = history_.now(), kept);
    if (lessons_) lessons_->Publish(model_.table());
  }

  Worth WorthOf(const Visit& visit) const {
    const Tick age = history_.now() - visit.tick;
    const Kind kind = visit.tail().second.kind;
    if (kind != kAwaited) return model_.WorthOf(kind, age);
    // It waits for its request for as long as it would be sure to under LRU.
    const float worth = age < Blocks() ? std::numeric_limits<float>::infinity() : 0;
    return {worth, 0, worth};
  }

  // LRU's choice stands unless another is worth less: surely so, until the policy has a lead.
  const Visit& Choose(const Idle& idle) {
    const Visit* choice = &visits_.oldest_first().front();
    const bool ahead = score_.Ahead();
    float lowest = ahead ? WorthOf(*choice).likely : WorthOf(*choice).least;
    if (lowest == 0 || score_.InDebt()) return *choice;
    const auto consider = [&](const Visit& visit) {
      if (const float worth = ahead ? WorthOf(visit).likely : WorthOf(visit).most;
          worth < lowest && idle(visit.tail().first)) {
        lowest = worth;
        choice = &visit;
      }
    };
    consider(visits_.oldest_first().back());
    const auto& all = visits_.in_any_order();
    for (size_t i = 0; i < std::min(all.size(), kSampledVisits); ++i) {
      consider(*all[all.size() <= kSampledVisits ? i : random_() % all.size()]);
    }
    return *choice;
  }

  std::optional<Address> OldestIdle(const Idle& idle) const {
    for (const Visit& visit : visits_.oldest_first()) {
      for (auto each = visit.chain.rbegin(); each != visit.chain.rend(); ++each) {
        if (idle(each->second->first)) return each->second->first;
      }
    }
    return std::nullopt;
  }

  const std::shared_ptr<Lessons> lessons_;
  ReuseModel model_;
  UseHistory history_{model_};
  Visits visits_;
  Scoreboard score_;
  Tick refitted_ = 0;
  bool full_ = false;
  std::optional<std::pair<Visits::Id, Kind>> chosen_;
  std::minstd_rand random_;  // the same in every rank, so that they tend to keep the same blocks
};

}  // namespace

std::unique_ptr<CachePolicy> NewLearnedPolicy(std::shared_ptr<Lessons> lessons) {
  return std::make_unique<LearnedPolicy>(std::move(lessons));
}

}  // namespace ucm
