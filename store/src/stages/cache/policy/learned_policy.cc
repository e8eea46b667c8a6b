// The learned eviction policy. It evicts the chunk with the lowest hit density, which is the
// expected hits of each of its blocks for the time that it would stay cached. None of the constants
// describes a workload: they bound work and memory, or weigh evidence.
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

constexpr size_t kSampledChains = 64;
constexpr Tick kRefitEvery = 1024;
// The length of the history, in block uses. It is this long because a small cache does best by
// keeping a few blocks many times as long as LRU would.
constexpr Tick kHistoryPerBlock = 32, kShortestHistory = 1 << 16;
constexpr double kHalfLifeInHistories = 2;
// The share of the evidence that is kept after a losing streak against LRU. With little evidence
// left, the policy behaves as LRU again.
constexpr double kKeptAfterLosses = 1.0 / 8;

// The kind of a chunk whose request has not used it yet, such as a prefetched chunk.
constexpr Kind kAwaited = UINT8_MAX;

class LearnedPolicy final : public CachePolicy {
 public:
  explicit LearnedPolicy(std::shared_ptr<PolicyState> policy_state)
      : policy_state_(std::move(policy_state)) {}

  void Observe(const Usage& usage) override {
    if (usage.hashes.empty()) return;
    const Tick length = std::clamp(kHistoryPerBlock * Blocks(), kShortestHistory, kOldestAge);
    history_.Trim(length, full_ ? chains_.block_count() : SIZE_MAX);

    const UseHistory::Effects effects = history_.Add(usage);
    for (const Address& tail : effects.superseded)
      chains_.SetAside(tail, history_.Find(tail)->kind);
    double hits = 0, lru_hits = 0;
    bool unbroken = true;
    for (const auto [index, lru_hit] : effects.reuses) {
      const CachedChains::Chunk* chunk = chains_.Find(usage.AddressOf(index));
      const auto blocks = double(usage.ExtentOf(index).blocks);
      unbroken &= chunk && !chunk->prefetched;
      hits += unbroken * blocks;
      lru_hits += lru_hit * blocks;
    }
    const auto restored = policy_state_ ? policy_state_->TakeRestored() : nullptr;
    if (restored) model_.Add(*restored);
    if (versus_lru_.Record(hits, lru_hits)) {
      Refit(kKeptAfterLosses);
    } else if (const Tick passed = history_.now() - refitted_; passed >= kRefitEvery || restored) {
      const double kept = std::exp2(-double(passed) / (kHalfLifeInHistories * double(length)));
      versus_lru_.Decay(kept);
      Refit(kept);
    }
    chosen_.reset();
  }

  void InsertOrTouch(const Address& address, Use use, size_t blocks) override {
    const CachedChains::Chunk* before = chains_.Find(address);
    if (before && before->kind != kAwaited && use.time_ns <= before->chain->id.time_ns) {
      return chains_.Resize(address, blocks);
    }
    const UseHistory::Record* record = history_.Find(address);
    const bool awaited = !record || record->time_ns < use.time_ns;
    const bool prefetched = awaited && (!before || before->prefetched);
    CachedChains::Chunk& chunk = chains_.Put(address, use, history_.now());
    chunk.kind = awaited ? kAwaited : record->kind;
    chunk.prefetched = prefetched;
    chains_.Resize(address, blocks);
    if (!awaited && IsSuperseded(record->kind)) chains_.SetAside(address, record->kind);
  }

  void Remove(const Address& address) override {
    chains_.Erase(address);
    if (chains_.block_count() == 0) full_ = false;
  }

  std::optional<Address> ChooseVictim(const IsEvictable& is_evictable) override {
    if (chains_.block_count() == 0) return std::nullopt;
    full_ = true;
    // A chain's chunks of one kind have the same hit density, so the last choice is reused while
    // they last.
    const Chain* chain = chosen_ ? chains_.Find(chosen_->first) : nullptr;
    if (!chain || chain->deepest().second.kind != chosen_->second ||
        !is_evictable(chain->deepest().first)) {
      chain = &Choose(is_evictable);
      chosen_.emplace(chain->id, chain->deepest().second.kind);
    }
    return is_evictable(chain->deepest().first) ? chain->deepest().first
                                                : OldestEvictable(is_evictable);
  }

 private:
  using Chain = CachedChains::Chain;

  Tick Blocks() const { return static_cast<Tick>(chains_.block_count()); }

  void Refit(double kept) {
    model_.Refit(refitted_ = history_.now(), kept);
    if (policy_state_) policy_state_->Publish(model_.table());
  }

  HitDensity HitDensityOf(const Chain& chain) const {
    const Tick age = history_.now() - chain.tick;
    const Kind kind = chain.deepest().second.kind;
    if (kind != kAwaited) return model_.HitDensityOf(kind, age);
    // An awaited chunk is protected for as long as LRU would be sure to keep it, and is the first
    // to go after that.
    const float density = age < Blocks() ? std::numeric_limits<float>::infinity() : 0;
    return {density, 0, density};
  }

  // Returns the oldest chain, as LRU would, unless a sampled chain has a lower hit density. Until
  // the policy is ahead of LRU, that chain's upper bound has to be below the oldest chain's lower
  // bound. Once it is ahead, the estimates are compared.
  const Chain& Choose(const IsEvictable& is_evictable) {
    const Chain* choice = &chains_.oldest_first().front();
    const bool ahead = versus_lru_.Ahead();
    float lowest = ahead ? HitDensityOf(*choice).estimate : HitDensityOf(*choice).lower;
    if (lowest == 0 || versus_lru_.OverLossBudget()) return *choice;
    const auto consider = [&](const Chain& chain) {
      if (const float density = ahead ? HitDensityOf(chain).estimate : HitDensityOf(chain).upper;
          density < lowest && is_evictable(chain.deepest().first)) {
        lowest = density;
        choice = &chain;
      }
    };
    consider(chains_.oldest_first().back());
    const auto& all = chains_.in_any_order();
    for (size_t i = 0; i < std::min(all.size(), kSampledChains); ++i) {
      consider(*all[all.size() <= kSampledChains ? i : random_() % all.size()]);
    }
    return *choice;
  }

  std::optional<Address> OldestEvictable(const IsEvictable& is_evictable) const {
    for (const Chain& chain : chains_.oldest_first()) {
      for (auto each = chain.chunks.rbegin(); each != chain.chunks.rend(); ++each) {
        if (is_evictable(each->second->first)) return each->second->first;
      }
    }
    return std::nullopt;
  }

  const std::shared_ptr<PolicyState> policy_state_;
  ReuseModel model_;
  UseHistory history_{model_};
  CachedChains chains_;
  LruComparison versus_lru_;
  Tick refitted_ = 0;
  bool full_ = false;
  std::optional<std::pair<CachedChains::Id, Kind>> chosen_;
  // The seed is the same on every rank, so that the ranks tend to keep the same chunks.
  std::minstd_rand random_;
};

}  // namespace

std::unique_ptr<CachePolicy> NewLearnedPolicy(std::shared_ptr<PolicyState> policy_state) {
  return std::make_unique<LearnedPolicy>(std::move(policy_state));
}

}  // namespace ucm
