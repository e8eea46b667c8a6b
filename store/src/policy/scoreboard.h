// A policy's hits against those that LRU would have had, and whether chance explains the gap.
#pragma once

#include <cmath>

namespace ucm {

// Not thread-safe.
class Scoreboard {
 public:
  // Takes one run's hits less LRU's. Returns whether that ends a losing streak too long for chance
  // (a CUSUM test), after which the score starts again.
  bool Record(double gain) {
    lead_.Add(gain);
    streak_.Add(-gain);
    if (streak_.total <= 0) streak_ = {};
    if (!streak_.Exceeds(3)) return false;
    lead_ = streak_ = {};
    return true;
  }

  bool Ahead() const { return lead_.Exceeds(2); }

  void Fade(double kept) { lead_ = {lead_.total * kept, lead_.squares * kept}; }

 private:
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
};

}  // namespace ucm
