#include "stages/posix/capacity/spot_check.h"

#include <cmath>

namespace ucm::capacity {
namespace {

constexpr size_t kListingsPerCheck = 16;
constexpr double kWeightOfEarlierChecks = 0.75;
// The surplus has to exceed this many standard errors.
constexpr double kSignificant = 3.5;
// Processes that keep a tally write format 2, unless a program uses the store's older API. Then the
// tallied files count as drift, which costs surveys but does no harm.
constexpr size_t kTalliedFormat = 1;

}  // namespace

bool SpotCheck::FindsDrift(double tallied, double tolerance_bytes) {
  files_.FindDirectories();
  const PerFormat mean_bytes = ledger_.MeanFileBytes();
  fans_ *= kWeightOfEarlierChecks;
  for (double& sum : surplus_) sum *= kWeightOfEarlierChecks;
  for (double& sum : squares_) sum *= kWeightOfEarlierChecks * kWeightOfEarlierChecks;

  const size_t start = random_();
  for (size_t i = 0, listings = 0; i < kFans && listings < kListingsPerCheck; ++i, ++fans_) {
    const size_t fan = (start + i) % kFans;
    listings += files_.DirectoriesIn(fan);
    auto [expected, tallied_then] = ledger_.FilesIn(fan);
    const PerFormat found = files_.CountFiles(fan);
    if (mean_bytes[kTalliedFormat] > 0) {
      expected[kTalliedFormat] += (tallied - tallied_then) / kFans / mean_bytes[kTalliedFormat];
    } else if (tallied > tallied_then) {
      // Nothing says yet how many files the tallied bytes are.
      expected[kTalliedFormat] = found[kTalliedFormat];
    }
    for (size_t format = 0; format < found.size(); ++format) {
      const double surplus = found[format] - expected[format];
      surplus_[format] += surplus;
      squares_[format] += surplus * surplus;
    }
  }
  for (size_t format = 0; format < surplus_.size(); ++format) {
    const double surplus = std::abs(surplus_[format]);
    const double bytes = surplus / fans_ * kFans * mean_bytes[format];
    const bool matters = mean_bytes[format] == 0 || bytes > tolerance_bytes;
    if (matters && surplus > kSignificant * std::sqrt(squares_[format])) return true;
  }
  return false;
}

void SpotCheck::Reset() {
  fans_ = 0;
  surplus_ = squares_ = {};
}

}  // namespace ucm::capacity
