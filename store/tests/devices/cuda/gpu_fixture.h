// A fixture whose KV memory is on the stand-in driver's GPU.
#pragma once

#include "store_fixture.h"
#include "ucm/cuda_device.h"

namespace ucm::testing {

constexpr int kCuda12_4 = 12040, kCuda12_8 = 12080, kCuda13 = 13000;

// Requires that the store has freed every driver resource, and has broken none of the driver's
// rules.
inline void RequireNoLeaks() {
  REQUIRE_EVENTUALLY(StandInLiveResources() == 0);
  REQUIRE(DriverViolation() == "");
}

// Every fragment of a slot is followed by a gap, which no copy may touch.
class GpuFixture : public StoreFixture {
 public:
  static constexpr size_t kSlots = 8;

  using Sizes = std::vector<size_t>;
  static inline const Sizes kUnalignedSizes = {4096, 1, 77, 320, 9000, 16};

  GpuFixture(int version, CudaCopy copy, const Sizes& sizes = kUnalignedSizes)
      : GpuFixture((StandInReset(version), CudaOptions{0, 2, copy, 60s}), sizes) {}

  // Unlike the constructor above, this one does not reset the driver.
  explicit GpuFixture(const CudaOptions& cuda, const Sizes& sizes = kUnalignedSizes) {
    for (size_t size : sizes) stride_ += size + 16;
    base_ = StandInAllocate(kSlots * stride_);
    uintptr_t at = base_;
    for (size_t size : sizes) {
      fragments_.push_back({at, size, stride_});
      at += size + 16;
    }
    memory = std::make_shared<Memory>(NewCudaDevice(cuda), std::vector(1, fragments_), kSlots);
    store->Prepare(*memory);
  }

  ~GpuFixture() {
    StandInHeal();
    store.reset();
    Eventually([&] { return memory->Revoke(); });
    StandInFree(base_);
  }

  // Returns the bytes that a slot has, gaps included, when it holds `block`.
  std::string Image(size_t block) const {
    std::string image(stride_, '\0');
    std::minstd_rand random(static_cast<unsigned>(block + 1));
    for (const Fragment& f : fragments_) {
      std::generate_n(&image[f.address - base_], f.size, [&] { return char(random() % 255 + 1); });
    }
    return image;
  }

  // Queues compute on the engine's stream that writes `block` to the slot.
  void Compute(size_t slot, size_t block) {
    StandInCompute(base_ + slot * stride_, Image(block).data(), stride_);
  }

  std::string Slot(size_t slot) const {
    return {static_cast<char*>(StandInPeek(base_ + slot * stride_)), stride_};
  }

  Transfer TransferOf(size_t block, size_t slot) const {
    // This can throw, and GCC 12 destroys a member twice if that happens inside the braces.
    const auto after = memory->device()->Mark(0);
    return {{partition, {HashOf(block)}}, memory, {slot}, {0, 1}, after};
  }

  Outcome Save(size_t block, size_t slot) {
    return Await(store->Dump(TransferOf(block, slot), 60s))[0];
  }
  Outcome Restore(size_t block, size_t slot) {
    return Await(store->Load(TransferOf(block, slot), 60s))[0];
  }

  // Saves block 5 from slot 0, and loads it into slot 1.
  void RequireRoundTrip() {
    Compute(0, 5);
    REQUIRE(Save(5, 0) == kOk);
    REQUIRE(Restore(5, 1) == kOk);
    REQUIRE(Slot(1) == Image(5));
    REQUIRE(DriverViolation() == "");
  }

  // Returns all of the store's notices so far, one on each line.
  std::string Notices() {
    for (const std::string& notice : store->TakeNotices()) notices_ += notice + '\n';
    return notices_;
  }

  std::string Describe() const { return memory->device()->Describe(); }

  std::shared_ptr<Memory> memory;

 private:
  std::string notices_;
  size_t stride_ = 0;
  uintptr_t base_;
  std::vector<Fragment> fragments_;
};

// Returns the error that starting a device with this copy path throws, or "".
inline std::string StartError(CudaCopy copy) {
  try {
    NewCudaDevice({0, 2, copy});
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

inline const char* FunctionOf(CudaCopy path) {
  if (path == CudaCopy::kPlain) return "cuMemcpyHtoDAsync";
  return path == CudaCopy::kBatch ? "cuMemcpyBatchAsync" : "cuLaunchKernel";
}

constexpr CudaCopy kPaths[] = {CudaCopy::kPlain, CudaCopy::kBatch, CudaCopy::kKernel};

}  // namespace ucm::testing
