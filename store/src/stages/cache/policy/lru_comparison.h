// Compares the learned policy's hits with the hits that LRU would have had, and tests whether
// chance explains the difference.
#pragma once

#include <cmath>

namespace ucm {

// Not thread-safe.
class LruComparison {
 public:
  // Records the policy's hits and LRU's for one use. Returns true when a losing streak has become
  // too long for chance, by a CUSUM test. The policy's lead then starts again from zero.
  bool Record(double hits, double lru_hits) {
    const double gain = hits - lru_hits;
    balance_ += gain + kAllowedLoss * lru_hits;
    over_budget_ &= balance_ < 0;
    lead_.Add(gain);
    streak_.Add(-gain);
    if (streak_.total <= 0) streak_ = {};
    if (!streak_.Exceeds(3)) return false;
    lead_ = streak_ = {};
    over_budget_ = balance_ < 0;
    return true;
  }

  // Returns whether the policy leads LRU by more than two standard errors.
  bool Ahead() const { return lead_.Exceeds(2); }
  // Returns whether a losing streak left the policy more than kAllowedLoss behind LRU, and it has
  // not caught up since. Being behind without a streak does not count, because evicting a young
  // block costs hits at once, while keeping an old one pays off later.
  bool OverLossBudget() const { return over_budget_; }

  // Scales past wins by `kept`. Losses do not decay, or a workload could mislead the policy again
  // and again.
  void Decay(double kept) {
    lead_ = {lead_.total * kept, lead_.squares * kept};
    if (balance_ > 0) balance_ *= kept;
  }

 private:
  static constexpr double kAllowedLoss = 0.005;  // A share of LRU's hits.

  struct Sum {
    double total = 0, squares = 0;

    void Add(double value) {
      total += value;
      squares += value * value;
    }
    bool Exceeds(double standard_errors) const {
      return total > standard_errors * std::sqrt(squares);
    }
  };

  Sum lead_, streak_;
  double balance_ = 0;
  bool over_budget_ = false;
};

}  // namespace ucm
