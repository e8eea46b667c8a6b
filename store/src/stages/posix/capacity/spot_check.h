// Notices changes to the store that no tally shows: the files of a server that keeps no tally, such
// as one of an older release, and the removals of an operator or of such a server.
//
// It lists a few random fans, and compares their numbers of files with the ledger's.
#pragma once

#include <random>

#include "stages/posix/capacity/ledger.h"
#include "stages/posix/capacity/stored_files.h"

namespace ucm::capacity {

// Not thread-safe.
class SpotCheck {
 public:
  SpotCheck(StoredFiles& files, Ledger& ledger) : files_(files), ledger_(ledger) {}

  // Lists some more fans. Returns whether the recent checks show, beyond chance, that the ledger is
  // wrong by more than `tolerance_bytes`. REQUIRES: every fan has been recorded.
  bool FindsDrift(double tallied, double tolerance_bytes);
  // Forgets the earlier checks.
  void Reset();

 private:
  StoredFiles& files_;
  Ledger& ledger_;
  std::minstd_rand random_{std::random_device()()};
  // The fans that were checked, and the sums of their surplus files and of the squares of those.
  // Older checks weigh less.
  double fans_ = 0;
  PerFormat surplus_{}, squares_{};
};

}  // namespace ucm::capacity
