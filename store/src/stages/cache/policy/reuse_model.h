// Estimates how soon each kind of block is used again, and from that the hit density of keeping
// one.
//
// Time is counted in block uses, called ticks. Blocks fall into kinds (see use_history.cc), and
// ages into bands. For each kind and band, a life table has the time that blocks spent at those
// ages (the exposure) and the number of reuses. Blocks that have not been reused yet add exposure
// too, so the rates are not biased towards early reuse. A chunk counts as its blocks, so the table
// does not depend on the size of chunks.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace ucm {

using Tick = int64_t;
using Kind = uint8_t;

// The kinds from kSavedKinds on are those of superseded tails. The lessons file has no room for
// them, so they are learned afresh after each start.
inline constexpr size_t kSavedKinds = 32, kKinds = kSavedKinds + 3;
inline constexpr size_t kBands = 34;

// There are two bands for each doubling of the age, so they start at 0, 16, 24, 32, 48, 64 and so
// on.
constexpr Tick BandStart(size_t band) {
  return band == 0 ? 0 : static_cast<Tick>(2 + (band - 1) % 2) << (3 + (band - 1) / 2);
}

inline constexpr Tick kOldestAge = BandStart(kBands - 1);

constexpr size_t BandOf(Tick age) {
  if (age < BandStart(1)) return 0;
  if (age >= kOldestAge) return kBands - 1;
  const size_t doublings = std::bit_width(static_cast<uint64_t>(age)) - 5;
  return 1 + 2 * doublings + (age >> (3 + doublings) & 1);
}

template <typename T>
using ByKindAndBand = std::array<std::array<T, kBands>, kKinds>;

struct LifeTable {
  struct Cell {
    double reuses = 0;
    double exposure = 0;
  };

  ByKindAndBand<Cell> cells{};
  // The blocks of a chain are reused together, so such a run is one observation and not many.
  // `run_weight_squared / run_weight` is the weight that counts as one observation.
  double run_weight = 0, run_weight_squared = 0;
};

// One use of a chunk, as the life table counts it. Its weight is the sum of its blocks' weights.
struct Sample {
  Kind kind;
  int64_t weight;
};

// The expected hits for each tick in the cache, if the block is kept for the length of time that
// maximises this ratio.
struct HitDensity {
  float estimate = 0;
  float lower = 0, upper = 0;  // The confidence bounds of the estimate.
};

// Not thread-safe.
class ReuseModel {
 public:
  // Record that a chunk enters or leaves an age band at `time`.
  void Enter(Sample chunk, size_t band, Tick time) { Move(chunk.kind, band, time, +chunk.weight); }
  void Leave(Sample chunk, size_t band, Tick time) { Move(chunk.kind, band, time, -chunk.weight); }
  void CountReuse(Sample chunk, size_t band) {
    table_.cells[chunk.kind][band].reuses += double(chunk.weight);
  }
  // Records the total weight of blocks of one kind that were reused together.
  void CountRun(double weight);
  void Add(const LifeTable& restored);

  // Decays the table to the share `kept`, and computes every hit density again.
  void Refit(Tick now, double kept);

  HitDensity HitDensityOf(Kind kind, Tick age) const { return hit_density_[kind][BandOf(age)]; }
  const LifeTable& table() const { return table_; }

 private:
  // The blocks that are in one cell now. The cell's exposure since the last refit is `exposure +
  // weight * (now - refitted_)`.
  struct Waiting {
    int64_t weight = 0;
    int64_t exposure = 0;
  };

  void Move(Kind kind, size_t band, Tick time, int64_t change) {
    waiting_[kind][band].weight += change;
    waiting_[kind][band].exposure -= change * (time - refitted_);
  }

  LifeTable table_;
  ByKindAndBand<Waiting> waiting_{};
  ByKindAndBand<HitDensity> hit_density_{};
  Tick refitted_ = 0;
};

}  // namespace ucm
