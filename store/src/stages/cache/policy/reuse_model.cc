#include "stages/cache/policy/reuse_model.h"

#include <algorithm>
#include <cmath>

namespace ucm {
namespace {

using ByBand = std::array<double, kBands>;

// The distance from an estimated hit density to its bounds.
constexpr double kStandardErrors = 2;

// Returns the Gittins index of each band: the best ratio of hits to time held, over every age at
// which the block could be evicted. `runs` is the number of observations behind each rate.
std::array<HitDensity, kBands> GittinsIndices(const ByBand& rates, const ByBand& runs) {
  // The expected hits and time held within each band, for a block that reaches the band.
  ByBand hits, held;
  for (size_t band = 0; band < kBands; ++band) {
    const auto width = double(BandStart(band + 1) - BandStart(band));
    hits[band] = -std::expm1(-rates[band] * width);
    held[band] = rates[band] > 0 ? hits[band] / rates[band] : width;
  }
  std::array<HitDensity, kBands> indices;
  for (size_t from = 0; from < kBands; ++from) {
    double estimate = 0, lower = 0, upper = 0, gain = 0, cost = 0, evidence = 1, waiting = 1;
    for (size_t band = from; band < kBands; ++band) {
      gain += waiting * hits[band];
      cost += waiting * held[band];
      waiting *= 1 - hits[band];
      evidence += runs[band];
      if (gain <= lower * cost) continue;
      const double ratio = gain / cost, margin = kStandardErrors / std::sqrt(evidence);
      lower = std::max(lower, ratio * (1 - margin));
      if (ratio <= estimate) continue;
      estimate = ratio;
      upper = ratio * (1 + margin);
    }
    indices[from] = {static_cast<float>(estimate), static_cast<float>(lower),
                     static_cast<float>(upper)};
  }
  return indices;
}

}  // namespace

void ReuseModel::CountRun(double weight) {
  table_.run_weight += weight;
  table_.run_weight_squared += weight * weight;
}

void ReuseModel::Add(const LifeTable& restored) {
  for (size_t kind = 0; kind < kKinds; ++kind) {
    for (size_t band = 0; band < kBands; ++band) {
      table_.cells[kind][band].reuses += restored.cells[kind][band].reuses;
      table_.cells[kind][band].exposure += restored.cells[kind][band].exposure;
    }
  }
  table_.run_weight += restored.run_weight;
  table_.run_weight_squared += restored.run_weight_squared;
}

void ReuseModel::Refit(Tick now, double kept) {
  ByBand pooled{}, exposure{};
  for (size_t kind = 0; kind < kKinds; ++kind) {
    for (size_t band = 0; band < kBands; ++band) {
      LifeTable::Cell& cell = table_.cells[kind][band];
      Waiting& waiting = waiting_[kind][band];
      cell.exposure += double(waiting.exposure + waiting.weight * (now - refitted_));
      waiting.exposure = 0;
      pooled[band] += cell.reuses *= kept;
      exposure[band] += cell.exposure *= kept;
    }
  }
  refitted_ = now;
  table_.run_weight *= kept;
  table_.run_weight_squared *= kept;
  for (size_t band = 0; band < kBands; ++band) pooled[band] /= std::max(exposure[band], 1.0);

  // Each estimate is shrunk towards a coarser one, which has the weight of one observed run. A
  // kind's overall level is shrunk towards that of all kinds, and a cell's rate towards the pooled
  // curve at that level.
  const double run = std::max(1.0, table_.run_weight_squared / std::max(table_.run_weight, 1.0));
  for (size_t kind = 0; kind < kKinds; ++kind) {
    const auto& cells = table_.cells[kind];
    double reuses = run, expected = run;
    for (size_t band = 0; band < kBands; ++band) {
      reuses += cells[band].reuses;
      expected += cells[band].exposure * pooled[band];
    }
    ByBand rates, runs;
    for (size_t band = 0; band < kBands; ++band) {
      const double usual = pooled[band] * reuses / expected;
      rates[band] = usual * (cells[band].reuses + run) / (cells[band].exposure * usual + run);
      runs[band] = cells[band].reuses / run;
    }
    hit_density_[kind] = GittinsIndices(rates, runs);
  }
}

}  // namespace ucm
