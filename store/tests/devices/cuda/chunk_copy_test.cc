// The CUDA device, when a chunk takes several copies.
#include "devices/cuda/gpu_fixture.h"
#include "stages/chunk_transfers.h"

namespace ucm::testing {
namespace {

// While this lives, new slots are on the stand-in's GPU.
struct SlotsOnGpu {
  explicit SlotsOnGpu(CudaCopy path, Clock::duration timeout = 60s) {
    StandInReset(kCuda13);
    Slots::device = NewCudaDevice({0, 4, path, timeout});
  }
  ~SlotsOnGpu() {
    StandInHeal();
    Slots::device = HostDevice();
  }
};

}  // namespace

TEST_CASE("CUDA: a chunk's slices round-trip by every copy path") {
  for (const CudaCopy path : kPaths) {
    CAPTURE(path);
    const SlotsOnGpu on_gpu(path);
    StoreFixture fixture;
    REQUIRE(Await(DumpChunks(fixture, {kWhole, {16, 5}})) == Outcomes(21, kOk));
    REQUIRE(LoadChunks(fixture, {{3, 13}, {16, 5}}) == Outcomes(18, kOk));
    REQUIRE(DriverViolation() == "");
  }
}

TEST_CASE("CUDA: a slice that stalls fails its chunk, and holds all of the chunk's slots") {
  const SlotsOnGpu on_gpu(CudaCopy::kPlain, 1s);
  StoreFixture fixture;
  Await(DumpChunks(fixture, {kWhole}));
  Transfer transfer = ChunksOf(fixture, fixture.target, {kWhole});
  transfer.after = std::make_shared<BeforeSecondCopy>([] { StandInHang("cuMemcpyHtoDAsync"); });
  const auto task = fixture.store->Load(transfer, 60s);
  REQUIRE(Await(task) == Outcomes(16, kFailed));
  REQUIRE(task->Stalled() == Range(16));
  REQUIRE_FALSE(task->Released());
  StandInHeal();
  REQUIRE_EVENTUALLY(task->Released());
  REQUIRE(DriverViolation() == "");
}

TEST_CASE("CUDA: a slice that cannot be copied out leaves no file") {
  const SlotsOnGpu on_gpu(CudaCopy::kPlain);
  StoreFixture fixture;
  const auto fail_after_first_write = std::make_shared<BeforeSecondCopy>([&] {
    Eventually([&] { return fixture.faults->Calls("write") == 1; });
    StandInFail("cuMemcpyDtoHAsync", 0);
  });
  REQUIRE(Await(DumpChunks(fixture, {kWhole}, fail_after_first_write)) == Outcomes(16, kFailed));
  REQUIRE_EVENTUALLY(fixture.faults->Calls("unlink") == 1);
  REQUIRE_EVENTUALLY(fixture.Files().empty());
  REQUIRE(DriverViolation() == "");
}

}  // namespace ucm::testing
