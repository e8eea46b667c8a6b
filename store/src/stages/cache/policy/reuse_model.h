// How soon each kind of block is used again, and so what keeping one is worth.
//
// Time is counted in block uses. A life table has, for each kind and band of ages, the time that
// blocks spent there and how many of them were used again. Blocks that are still waiting count
// too, so the rates are not biased towards those that came back early.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace ucm {

using Tick = int64_t;
using Kind = uint8_t;

inline constexpr size_t kKinds = 32;
inline constexpr size_t kBands = 34;

// Two bands to each doubling of the age, from 16 on.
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
  // A chain's blocks come back together, so they are one piece of evidence, not many. The second
  // sum over the first is how much weight makes one.
  double run_weight = 0, run_weight_squared = 0;
};

// A block as the table counts it.
struct Sample {
  Kind kind;
  uint16_t weight;
};

// Hits for each unit of time in the cache, if a block is kept for as long as serves that best.
struct HitDensity {
  float estimate = 0;
  float lower = 0, upper = 0;  // that the evidence allows
};

// Not thread-safe.
class ReuseModel {
 public:
  // A block comes into a band, or goes out of it, at that time.
  void Enter(Sample block, size_t band, Tick time) { Move(block.kind, band, time, +block.weight); }
  void Leave(Sample block, size_t band, Tick time) { Move(block.kind, band, time, -block.weight); }
  void CountReuse(Sample block, size_t band) {
    table_.cells[block.kind][band].reuses += block.weight;
  }
  // The total weight of some blocks of one kind that were reused together.
  void CountRun(double weight);
  void Add(const LifeTable& restored);

  // Fades the table to the share `kept`, and works out every worth again.
  void Refit(Tick now, double kept);

  HitDensity HitDensityOf(Kind kind, Tick age) const { return hit_density_[kind][BandOf(age)]; }
  const LifeTable& table() const { return table_; }

 private:
  // The exposure since the last refit is `exposure + weight * (now - refitted_)`.
  struct Waiting {
    int64_t weight = 0;
    int64_t exposure = 0;
  };

  void Move(Kind kind, size_t band, Tick time, int change) {
    waiting_[kind][band].weight += change;
    waiting_[kind][band].exposure -= change * (time - refitted_);
  }

  LifeTable table_;
  ByKindAndBand<Waiting> waiting_{};
  ByKindAndBand<HitDensity> hit_density_{};
  Tick refitted_ = 0;
};

}  // namespace ucm
