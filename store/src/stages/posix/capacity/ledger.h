// The collector's memory of the store: how large it is, and which files to evict next.
//
// A survey goes through the store one fan at a time. A fan is the fan-out directories with one
// name, in all roots, formats and namespaces. Between surveys, the size is what the last survey
// found, plus what the writers have tallied, less what was evicted. Hashes spread files evenly over
// the fans, so a first survey gives an estimate long before it ends.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "format/names.h"

namespace ucm::capacity {

inline constexpr size_t kFans = size_t{1} << (4 * names::kFanDigits);

// A number for each format, in the order of names::kTops.
using PerFormat = std::array<double, names::kTops.size()>;

// Shards of one chunk that lie in one directory. They are used together, so one time stands for all
// of them.
struct Candidate {
  int64_t time_ns;
  Address address;  // That of the first shard.
  uint64_t shards;  // Bit i is set if there is a file for the shard `address.partition.shard + i`.
  uint64_t bytes;
  uint32_t root;

  size_t fan() const { return size_t{address.hash[0]} << 4 | address.hash[1] >> 4; }
  size_t format() const { return address.partition.owner.has_value(); }
  // The address breaks ties in the same way in every process, so two collectors evict the same
  // files.
  auto operator<=>(const Candidate&) const = default;
};

struct FanSurvey {
  size_t fan;
  std::vector<Candidate> candidates;
};

// What became of a candidate that was to be evicted.
struct Eviction {
  Candidate candidate;
  // The files that are no longer there, whoever removed them.
  uint64_t gone_shards = 0;
  std::optional<int64_t> used_at_ns{};  // Set if the chunk was kept for a later use.
  bool has_failed = false;
};

// Thread-safe. In every method, `tallied` is the running total of the bytes that writers have
// tallied.
class Ledger {
 public:
  // Until a survey knows better, the store has this size when `tallied` is 0.
  explicit Ledger(double assumed_bytes) : base_bytes_(assumed_bytes) {}

  // Forgets all fans, so that the next survey is a first one.
  void Forget();
  void Record(std::vector<FanSurvey> surveys, double tallied);
  // Corrects the size, unless it exceeds what was found by no more than `racing_bytes`. Those were
  // written while their fans were listed, so the survey may have missed any of them.
  // REQUIRES: every fan has been recorded.
  void EndSurvey(double racing_bytes = 0);

  // Returns the bytes to evict from the recorded fans, to bring them down to their share of
  // `size`.
  double Excess(double size, double tallied);
  // Removes and returns the oldest candidates, until they have `bytes` or `max_files`. It stops at
  // an exhausted fan, whose next chunk may be older than any candidate.
  std::vector<Candidate> TakeOldest(double bytes, size_t max_files);
  // A chunk that could not be removed still counts, but no later survey makes it a candidate.
  void Settle(const std::vector<Eviction>& evictions);
  bool HasFailures();
  // Lets the next survey make candidates of the chunks that could not be removed.
  void ForgetFailures();
  // A fan is exhausted if its candidates have run out, although it had more than were remembered.
  // If there is one, this returns the fans that are or soon will be, with the most urgent first.
  std::vector<size_t> FansToRefill();

  double UsedBytes(double tallied);
  // Returns whether the size rests on a survey, and not on the assumption.
  bool IsMeasured();
  // Returns the time of the oldest candidate.
  std::optional<int64_t> Cutoff();
  // Returns the mean size of a file in each format, or 0 for a format with none.
  PerFormat MeanFileBytes();
  // Returns the files that the fan had when it was recorded, less those evicted, and the value of
  // `tallied` then.
  std::pair<PerFormat, double> FilesIn(size_t fan);

 private:
  struct Fan {
    bool is_recorded = false;
    bool has_more = false;  // Whether it has chunks that are not among the candidates.
    PerFormat files{}, bytes{};
    double tallied = 0;
    std::vector<Candidate> candidates;  // The oldest is the last.

    bool IsExhausted() const { return has_more && candidates.empty(); }
    // The bytes that the fan would have had when `tallied` was 0.
    double BaseBytes() const { return bytes[0] + bytes[1] - tallied / kFans; }
  };

  // These two methods require mutex_.
  bool HasEnoughSample() const;
  double RecordedBaseBytes() const;

  std::mutex mutex_;

  // Guarded by mutex_:
  std::vector<Fan> fans_{kFans};
  // The newest chunk of each fan that could not be removed. Eviction goes in order of age, so the
  // older ones have been tried too, and this one entry stands for any number of failures.
  std::vector<std::optional<Candidate>> last_failed_{kFans};
  double base_bytes_;  // The store's size is this plus `tallied`.
  bool is_measured_ = false;
  // The progress of the first survey. `sample_bytes_` is the sum of the fans' BaseBytes() as
  // they were first found.
  size_t recorded_fans_ = 0, sample_chunks_ = 0;
  double sample_bytes_ = 0, first_tallied_ = 0;
};

}  // namespace ucm::capacity
