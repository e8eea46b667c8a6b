// Copies and compute that never end.
#include "devices/cuda/gpu_fixture.h"

namespace ucm::testing {

TEST(CudaStallALoadEndsKeepsItsSlotAndLeavesThePathToOthers) {
  StandInReset(kCuda13);
  GpuFixture fixture({0, 1, CudaCopy::kAuto, 1s});
  CHECK(fixture.RoundTrips());
  StandInHang("cuMemcpyBatchAsync");
  const auto task = fixture.store->Load(fixture.TransferOf(5, 2), 60s);
  CHECK(Await(task) == Outcomes{kFailed} && Has(task->Error(), "copy_timeout_ms"));
  CHECK(!task->Released() && task->Stalled() == std::vector<size_t>{0});
  CHECK(fixture.Noticed("copies take another path"));

  const size_t batches = StandInCalls("cuMemcpyBatchAsync");
  fixture.Compute(0, 6);
  CHECK(fixture.Save(6, 0) == kOk && fixture.Restore(6, 3) == kOk &&
        fixture.Slot(3) == fixture.Image(6));
  CHECK(StandInCalls("cuMemcpyBatchAsync") == batches);

  // It lands late, from a buffer that nothing else has used meanwhile.
  StandInHeal();
  CHECK(Eventually([&] { return task->Released(); }) && fixture.Slot(2) == fixture.Image(5));
  CHECK(fixture.Noticed("have ended") && fixture.Restore(6, 4) == kOk);
  CHECK(StandInCalls("cuMemcpyBatchAsync") == batches && !*StandInViolation());
}

TEST(CudaStallASaveStoresNothingEvenOnceItEnds) {
  for (const size_t cache_bytes : {0, 1 << 20}) {
    StandInReset(kCuda13);
    GpuFixture fixture({0, 1, CudaCopy::kBatch, 1s});
    fixture.cache_bytes = cache_bytes;
    fixture.Reopen();
    StandInHang("cuMemcpyBatchAsync");
    const auto task = fixture.store->Dump(fixture.TransferOf(5, 0), 60s);
    CHECK(Await(task) == Outcomes{kFailed});
    StandInHeal();
    CHECK(Eventually([&] { return task->Released(); }));
    CHECK(fixture.Save(6, 0) == kOk && fixture.Restore(5, 1) == kMissing);
  }
}

TEST(CudaStallOfEveryPathFailsWhatIsQueuedAndWhatFollows) {
  StandInReset(kCuda13);
  GpuFixture fixture({0, 1, CudaCopy::kBatch, 1s});
  CHECK(fixture.RoundTrips());
  StandInHang("cuMemcpyBatchAsync");
  const auto first = fixture.store->Load(fixture.TransferOf(5, 2), 1h);
  CHECK(Eventually([] { return StandInQueuedCopies() > 0; }));
  const auto queued = fixture.store->Load(fixture.TransferOf(5, 3), 1h);
  CHECK(Await(queued) == Outcomes{kFailed} && queued->Released());
  CHECK(fixture.Restore(5, 4) == kFailed && fixture.Noticed("nothing is loaded or saved"));
  StandInHeal();
  CHECK(Eventually([&] { return first->Released(); }) && fixture.Restore(5, 4) == kOk);
  CHECK(fixture.Slot(3) == fixture.Slot(7));  // untouched
}

TEST(CudaStallClosingNeitherWaitsNorFreesWhatTheCopyUses) {
  {
    StandInReset(kCuda13);
    GpuFixture fixture({0, 1, CudaCopy::kBatch, 1s});
    CHECK(fixture.RoundTrips());
    StandInHang("cuMemcpyBatchAsync");
    const auto task = fixture.store->Load(fixture.TransferOf(5, 2), 1h);
    CHECK(Eventually([] { return StandInQueuedCopies() > 0; }));
    const size_t unpins = StandInCalls("cuMemHostUnregister");
    fixture.store.reset();
    CHECK(!fixture.memory->Revoke() && StandInCalls("cuMemHostUnregister") == unpins);
    StandInHeal();
    CHECK(Eventually([&] { return task->Released(); }) && fixture.Slot(2) == fixture.Image(5));
  }
  CHECK(NothingLeaks());
}

TEST(CudaStallOfUnpinningDoesNotHoldUpClosing) {
  {
    StandInReset(kCuda13);
    GpuFixture fixture({0, 1, CudaCopy::kBatch, 200ms});
    const size_t unpins = StandInCalls("cuMemHostUnregister");
    StandInHang("cuMemHostUnregister");
    fixture.store.reset();
    CHECK(Eventually([&] { return StandInCalls("cuMemHostUnregister") == unpins + 1; }));
  }
  CHECK(NothingLeaks());
}

TEST(CudaStallOfComputeExpiresATransferAndFreesItsThreads) {
  GpuFixture fixture(kCuda13, CudaCopy::kAuto);
  StandInHang("compute");
  fixture.Compute(0, 5);
  for (size_t block : Range(4)) {  // more than there are threads to wait
    const auto task = fixture.store->Dump(fixture.TransferOf(block, 0), 50ms);
    CHECK(Await(task) == Outcomes{kExpired} && task->Released());
  }
  Transfer unordered = fixture.TransferOf(9, 1);
  unordered.after = nullptr;
  CHECK(Await(fixture.store->Dump(unordered, 60s)) == Outcomes{kOk});
}

}  // namespace ucm::testing
