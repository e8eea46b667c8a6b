// The CUDA device, when a copy or the engine's compute never ends.
#include "devices/cuda/gpu_fixture.h"

namespace ucm::testing {

TEST_CASE("CUDA: a stalled load fails and keeps its slot while later copies take another path") {
  StandInReset(kCuda13);
  GpuFixture fixture({0, 1, CudaCopy::kAuto, 1s});
  fixture.RequireRoundTrip();
  StandInHang("cuMemcpyBatchAsync");
  const auto task = fixture.store->Load(fixture.TransferOf(5, 2), 60s);
  REQUIRE(Await(task) == Outcomes{kFailed});
  REQUIRE(task->Error() == Containing("copy_timeout_ms"));
  REQUIRE_FALSE(task->Released());
  REQUIRE(task->Stalled() == std::vector<size_t>{0});
  REQUIRE(fixture.Notices() == Containing("copies take another path"));

  const size_t batches = StandInCalls("cuMemcpyBatchAsync");
  fixture.Compute(0, 6);
  REQUIRE(fixture.Save(6, 0) == kOk);
  REQUIRE(fixture.Restore(6, 3) == kOk);
  REQUIRE(fixture.Slot(3) == fixture.Image(6));
  REQUIRE(StandInCalls("cuMemcpyBatchAsync") == batches);

  // The stalled copy lands late, from a buffer that nothing else has used meanwhile.
  StandInHeal();
  REQUIRE_EVENTUALLY(task->Released());
  REQUIRE(fixture.Slot(2) == fixture.Image(5));
  REQUIRE(fixture.Notices() == Containing("have ended"));
  REQUIRE(fixture.Restore(6, 4) == kOk);
  REQUIRE(StandInCalls("cuMemcpyBatchAsync") == batches);
  REQUIRE(DriverViolation() == "");
}

TEST_CASE("CUDA: a stalled save stores nothing even after its copy ends") {
  for (const size_t cache_bytes : {0, 1 << 20}) {
    CAPTURE(cache_bytes);
    StandInReset(kCuda13);
    GpuFixture fixture({0, 1, CudaCopy::kBatch, 1s});
    fixture.cache_bytes = cache_bytes;
    fixture.Reopen();
    StandInHang("cuMemcpyBatchAsync");
    const auto task = fixture.store->Dump(fixture.TransferOf(5, 0), 60s);
    REQUIRE(Await(task) == Outcomes{kFailed});
    StandInHeal();
    REQUIRE_EVENTUALLY(task->Released());
    REQUIRE(fixture.Save(6, 0) == kOk);
    REQUIRE(fixture.Restore(5, 1) == kMissing);
  }
}

TEST_CASE("CUDA: when every path has stalled both queued and new copies fail") {
  StandInReset(kCuda13);
  GpuFixture fixture({0, 1, CudaCopy::kBatch, 1s});
  fixture.RequireRoundTrip();
  StandInHang("cuMemcpyBatchAsync");
  const auto first = fixture.store->Load(fixture.TransferOf(5, 2), 1h);
  REQUIRE_EVENTUALLY(StandInQueuedCopies() > 0);
  const auto queued = fixture.store->Load(fixture.TransferOf(5, 3), 1h);
  REQUIRE(Await(queued) == Outcomes{kFailed});
  REQUIRE(queued->Released());
  REQUIRE(fixture.Restore(5, 4) == kFailed);
  REQUIRE(fixture.Notices() == Containing("nothing is loaded or saved"));
  StandInHeal();
  REQUIRE_EVENTUALLY(first->Released());
  REQUIRE(fixture.Restore(5, 4) == kOk);
  REQUIRE(fixture.Slot(3) == fixture.Slot(7));  // Slot 3 is as untouched as slot 7.
}

TEST_CASE("CUDA: closing neither waits for a stalled copy nor frees its memory") {
  {
    StandInReset(kCuda13);
    GpuFixture fixture({0, 1, CudaCopy::kBatch, 1s});
    fixture.RequireRoundTrip();
    StandInHang("cuMemcpyBatchAsync");
    const auto task = fixture.store->Load(fixture.TransferOf(5, 2), 1h);
    REQUIRE_EVENTUALLY(StandInQueuedCopies() > 0);
    const size_t unpins = StandInCalls("cuMemHostUnregister");
    fixture.store.reset();
    REQUIRE_FALSE(fixture.memory->Revoke());
    REQUIRE(StandInCalls("cuMemHostUnregister") == unpins);
    StandInHeal();
    REQUIRE_EVENTUALLY(task->Released());
    REQUIRE(fixture.Slot(2) == fixture.Image(5));
  }
  RequireNoLeaks();
}

TEST_CASE("CUDA: closing does not wait for an unpin that hangs") {
  {
    StandInReset(kCuda13);
    GpuFixture fixture({0, 1, CudaCopy::kBatch, 200ms});
    const size_t unpins = StandInCalls("cuMemHostUnregister");
    StandInHang("cuMemHostUnregister");
    fixture.store.reset();
    REQUIRE_EVENTUALLY(StandInCalls("cuMemHostUnregister") == unpins + 1);
  }
  RequireNoLeaks();
}

TEST_CASE("CUDA: a transfer behind hung compute expires and frees its threads") {
  GpuFixture fixture(kCuda13, CudaCopy::kAuto);
  StandInHang("compute");
  fixture.Compute(0, 5);
  for (size_t block : Range(4)) {  // More dumps than there are copy threads.
    const auto task = fixture.store->Dump(fixture.TransferOf(block, 0), 50ms);
    REQUIRE(Await(task) == Outcomes{kExpired});
    REQUIRE(task->Released());
  }
  Transfer unordered = fixture.TransferOf(9, 1);
  unordered.after = nullptr;
  REQUIRE(Await(fixture.store->Dump(unordered, 60s)) == Outcomes{kOk});
}

}  // namespace ucm::testing
