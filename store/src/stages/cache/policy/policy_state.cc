#include "stages/cache/policy/policy_state.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "format/crc32c.h"

namespace ucm {
namespace {

// Change the magic whenever the meaning of the kinds or bands changes.
constexpr std::array<char, 12> kSnapshotMagic = {'U', 'C', 'M', 'L', 'E', 'S',
                                                 'S', 'O', 'N', 'S', ' ', '1'};

// No decayed table reaches this count. A larger one is rejected, because new evidence would take
// too long to outweigh it.
constexpr double kLargestCount = 1e20;

struct SavedTable {
  std::array<std::array<LifeTable::Cell, kBands>, kSavedKinds> cells;
  double run_weight, run_weight_squared;
};

struct Snapshot {
  std::array<char, 12> magic;
  uint32_t checksum;
  std::array<double, sizeof(SavedTable) / sizeof(double)> table;

  uint32_t Checksum() const { return Crc32c(std::as_bytes(std::span(table))); }
};

}  // namespace

std::unique_ptr<LifeTable> PolicyState::TakeRestored() {
  std::lock_guard lock(mutex_);
  return std::move(restored_);
}

void PolicyState::Publish(const LifeTable& table) {
  std::lock_guard lock(mutex_);
  // Until the policy has merged the restored table, its own table must not replace the persisted
  // one.
  if (!restored_) latest_ = table;
}

bool PolicyState::Restore(std::string_view bytes) {
  Snapshot snapshot;
  if (bytes.size() != sizeof snapshot) return false;
  std::memcpy(&snapshot, bytes.data(), sizeof snapshot);
  const auto is_count = [](double value) { return value >= 0 && value < kLargestCount; };
  if (snapshot.magic != kSnapshotMagic || snapshot.checksum != snapshot.Checksum() ||
      !std::ranges::all_of(snapshot.table, is_count)) {
    return false;
  }
  const auto saved = std::bit_cast<SavedTable>(snapshot.table);
  std::lock_guard lock(mutex_);
  restored_ =
      std::make_unique<LifeTable>(LifeTable{{}, saved.run_weight, saved.run_weight_squared});
  std::ranges::copy(saved.cells, restored_->cells.begin());
  latest_.reset();
  return true;
}

std::string PolicyState::TakeSnapshot() {
  std::lock_guard lock(mutex_);
  if (!latest_) return {};
  SavedTable saved{{}, latest_->run_weight, latest_->run_weight_squared};
  std::copy_n(latest_->cells.begin(), kSavedKinds, saved.cells.begin());
  Snapshot snapshot{kSnapshotMagic, 0, std::bit_cast<decltype(Snapshot::table)>(saved)};
  latest_.reset();
  snapshot.checksum = snapshot.Checksum();
  return {reinterpret_cast<const char*>(&snapshot), sizeof snapshot};
}

}  // namespace ucm
