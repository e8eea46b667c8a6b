#include "rig.h"

namespace ucm::testing {
namespace {

struct CountingDevice : Device {
  Status Copy(Direction direction, std::span<const Run> runs) override {
    batches.push_back(runs.size());
    return HostDevice()->Copy(direction, runs);
  }
  std::shared_ptr<void> Pin(std::span<std::byte>) override { return nullptr; }
  std::shared_ptr<Fence> Mark(uintptr_t) override { return nullptr; }
  std::string Describe() const override { return "counting"; }

  std::vector<size_t> batches;
};

uintptr_t At(const std::vector<std::byte>& bytes, size_t offset) {
  return reinterpret_cast<uintptr_t>(bytes.data()) + offset;
}

}  // namespace

TEST(FiftyThousandFragmentsAreSplitIntoBatches) {
  constexpr size_t kFragments = 50'000;
  std::vector<std::byte> engine(2 * kFragments), buffer(kFragments);
  std::vector<Fragment> fragments;
  for (size_t i = 0; i < kFragments; ++i) {
    engine[2 * i] = static_cast<std::byte>(i % 251);
    fragments.push_back({At(engine, 2 * i), 1, 1});
  }
  const auto device = std::make_shared<CountingDevice>();
  CHECK(Memory(device, {fragments}, 1)
            .Copy(Device::Direction::kFromEngine, 0, {0, 1}, buffer.data())
            .ok());
  CHECK(device->batches.size() > 1 && std::ranges::max(device->batches) <= Device::kMaxBatch);
  for (size_t i = 0; i < kFragments; ++i) CHECK(buffer[i] == engine[2 * i]);
}

TEST(AdjacentFragmentsAreCopiedAsOne) {
  std::vector<std::byte> engine(64), buffer(24);
  const auto device = std::make_shared<CountingDevice>();
  const Memory memory(
      device, {{{At(engine, 0), 8, 32}, {At(engine, 8), 8, 32}}, {{At(engine, 16), 8, 32}}}, 2);
  CHECK(memory.Copy(Device::Direction::kFromEngine, 1, {0, 2}, buffer.data()).ok());
  CHECK(device->batches == std::vector<size_t>{1});
}

TEST(FragmentsThatCannotBeSlotsAreRejected) {
  for (const Fragment& bad :
       {Fragment{0, 8, 8}, Fragment{64, 0, 8}, Fragment{64, 8, 4}, Fragment{64, 8, SIZE_MAX}}) {
    CHECK(Throws<std::invalid_argument>([&] { Memory(HostDevice(), {{bad}}, 2); }));
  }
}

TEST(RevokedMemoryIsNeverTouched) {
  Rig rig;
  Await(rig.Dump({0}));
  rig.target.memory->Revoke();
  CHECK(Await(rig.Load({0})) == Outcomes{kFailed});
  CHECK(rig.target.Untouched(0));
}

}  // namespace ucm::testing
