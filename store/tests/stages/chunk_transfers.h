// Transfers of chunks through a StoreFixture. The blocks of one sequence fill the fixture's slots
// in order, and a whole chunk takes three slices in the Posix stage.
#pragma once

#include "store_fixture.h"

namespace ucm::testing {

using Extents = std::vector<Extent>;

inline constexpr Extent kWhole{0, Slots::kChunkBlocks};

// Block i uses slot i. Each extent is under the hash of the whole chunk that it lies in.
inline Transfer ChunksOf(const StoreFixture& fixture, const Slots& slots, const Extents& extents) {
  Transfer transfer = fixture.TransferOf(slots, {});
  transfer.partition.owner = OwnerTag{5};
  transfer.memory = slots.chunked;
  transfer.extents = extents;
  for (const Extent extent : extents) {
    transfer.hashes.push_back(HashOf(extent.first / Slots::kChunkBlocks));
    for (size_t block : Range(extent.blocks)) transfer.slots.push_back(extent.first + block);
  }
  return transfer;
}

inline std::shared_ptr<Task> DumpChunks(StoreFixture& fixture, const Extents& extents,
                                        std::shared_ptr<Fence> after = {}) {
  Transfer transfer = ChunksOf(fixture, fixture.source, extents);
  for (size_t block : transfer.slots) fixture.source.Fill(block, block);
  transfer.after = std::move(after);
  return fixture.store->Dump(transfer, 60s);
}

// Loads into new slots, and returns the outcomes. Requires that each block that loaded is in its
// slot, and that no slot was touched that the load did not name or that was missing.
inline Outcomes LoadChunks(StoreFixture& fixture, const Extents& extents,
                           PartRange parts = {0, 3}) {
  const Slots slots;
  Transfer transfer = ChunksOf(fixture, slots, extents);
  transfer.parts = parts;
  const Outcomes outcomes = Await(fixture.store->Load(transfer, 60s));
  Outcomes by_slot(Slots::kCount, kMissing);
  for (size_t i : Range(outcomes.size())) by_slot[transfer.slots[i]] = outcomes[i];
  for (size_t slot : Range(Slots::kCount)) {
    CAPTURE(slot);
    if (by_slot[slot] == kOk) REQUIRE(slots.Holds(slot, slot, parts));
    if (by_slot[slot] == kMissing) REQUIRE(slots.Untouched(slot));
  }
  return outcomes;
}

// A transfer waits for its fence before each copy. So this one acts between two slices of a chunk.
class BeforeSecondCopy final : public Fence {
 public:
  explicit BeforeSecondCopy(std::function<void()> action) : action_(std::move(action)) {}

  Status Wait(const std::function<bool()>&) override {
    if (++copies_ == 2) action_();
    return {};
  }

 private:
  const std::function<void()> action_;
  std::atomic<size_t> copies_ = 0;
};

}  // namespace ucm::testing
