// A policy's hits against those that LRU would have had, and whether chance explains the gap.
#pragma once

#include <cmath>

namespace ucm {

// Not thread-safe.
class LruComparison {
 public:
  // Takes one run's hits, and LRU's. Returns whether that ends a losing streak too long for chance
  // (a CUSUM test), after which the lead starts again.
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

  bool Ahead() const { return lead_.Exceeds(2); }
  // A losing streak left it further behind than is allowed, and it has yet to make that up. Being
  // behind is not enough: giving up a young block costs at once, and keeping an old one pays later.
  bool OverLossBudget() const { return over_budget_; }

  // Wins fade, and debts do not, or a workload could mislead the policy again and again.
  void Decay(double kept) {
    lead_ = {lead_.total * kept, lead_.squares * kept};
    if (balance_ > 0) balance_ *= kept;
  }

 private:
  static constexpr double kAllowedLoss = 0.005;  // of LRU's hits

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
