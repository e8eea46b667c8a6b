// Copies and compute that never end.
#include "devices/cuda/gpu_fixture.h"

namespace ucm::testing {

TEST(CudaStallALoadEndsKeepsItsSlotAndLeavesThePathToOthers) {
  StandInReset(kNew);
  GpuRig rig({0, 1, CudaCopy::kAuto, 1s});
  CHECK(rig.RoundTrips());
  StandInHang("cuMemcpyBatchAsync");
  const auto task = rig.store->Load(rig.Moving(5, 2), 60s);
  CHECK(Await(task) == Outcomes{kFailed} && Has(task->Error(), "copy_timeout_ms"));
  CHECK(!task->Released() && task->Stalled() == std::vector<size_t>{0});
  CHECK(rig.Noticed("copies take another path"));

  const size_t batches = StandInCalls("cuMemcpyBatchAsync");
  rig.Compute(0, 6);
  CHECK(rig.Save(6, 0) == kOk && rig.Restore(6, 3) == kOk && rig.Slot(3) == rig.Image(6));
  CHECK(StandInCalls("cuMemcpyBatchAsync") == batches);

  // It lands late, from a buffer that nothing else has used meanwhile.
  StandInHeal();
  CHECK(Eventually([&] { return task->Released(); }) && rig.Slot(2) == rig.Image(5));
  CHECK(rig.Noticed("have ended") && rig.Restore(6, 4) == kOk);
  CHECK(StandInCalls("cuMemcpyBatchAsync") == batches && !*StandInViolation());
}

TEST(CudaStallASaveStoresNothingEvenOnceItEnds) {
  for (const size_t cache_bytes : {0, 1 << 20}) {
    StandInReset(kNew);
    GpuRig rig({0, 1, CudaCopy::kBatch, 1s});
    rig.cache_bytes = cache_bytes;
    rig.Reopen();
    StandInHang("cuMemcpyBatchAsync");
    const auto task = rig.store->Dump(rig.Moving(5, 0), 60s);
    CHECK(Await(task) == Outcomes{kFailed});
    StandInHeal();
    CHECK(Eventually([&] { return task->Released(); }));
    CHECK(rig.Save(6, 0) == kOk && rig.Restore(5, 1) == kMissing);
  }
}

TEST(CudaStallOfEveryPathFailsWhatIsQueuedAndWhatFollows) {
  StandInReset(kNew);
  GpuRig rig({0, 1, CudaCopy::kBatch, 1s});
  CHECK(rig.RoundTrips());
  StandInHang("cuMemcpyBatchAsync");
  const auto first = rig.store->Load(rig.Moving(5, 2), 1h);
  CHECK(Eventually([] { return StandInQueuedCopies() > 0; }));
  const auto queued = rig.store->Load(rig.Moving(5, 3), 1h);
  CHECK(Await(queued) == Outcomes{kFailed} && queued->Released());
  CHECK(rig.Restore(5, 4) == kFailed && rig.Noticed("nothing is loaded or saved"));
  StandInHeal();
  CHECK(Eventually([&] { return first->Released(); }) && rig.Restore(5, 4) == kOk);
  CHECK(rig.Slot(3) == rig.Slot(7));  // untouched
}

TEST(CudaStallClosingNeitherWaitsNorFreesWhatTheCopyUses) {
  {
    StandInReset(kNew);
    GpuRig rig({0, 1, CudaCopy::kBatch, 1s});
    CHECK(rig.RoundTrips());
    StandInHang("cuMemcpyBatchAsync");
    const auto task = rig.store->Load(rig.Moving(5, 2), 1h);
    CHECK(Eventually([] { return StandInQueuedCopies() > 0; }));
    const size_t unpins = StandInCalls("cuMemHostUnregister");
    rig.store.reset();
    CHECK(!rig.memory->Revoke() && StandInCalls("cuMemHostUnregister") == unpins);
    StandInHeal();
    CHECK(Eventually([&] { return task->Released(); }) && rig.Slot(2) == rig.Image(5));
  }
  CHECK(NothingIsLeft());
}

TEST(CudaStallOfUnpinningDoesNotHoldUpClosing) {
  {
    StandInReset(kNew);
    GpuRig rig({0, 1, CudaCopy::kBatch, 200ms});
    const size_t unpins = StandInCalls("cuMemHostUnregister");
    StandInHang("cuMemHostUnregister");
    rig.store.reset();
    CHECK(Eventually([&] { return StandInCalls("cuMemHostUnregister") == unpins + 1; }));
  }
  CHECK(NothingIsLeft());
}

TEST(CudaStallOfComputeExpiresATransferAndFreesItsThreads) {
  GpuRig rig(kNew, CudaCopy::kAuto);
  StandInHang("compute");
  rig.Compute(0, 5);
  for (size_t block : Range(4)) {  // more than there are threads to wait
    const auto task = rig.store->Dump(rig.Moving(block, 0), 50ms);
    CHECK(Await(task) == Outcomes{kExpired} && task->Released());
  }
  Transfer unordered = rig.Moving(9, 1);
  unordered.after = nullptr;
  CHECK(Await(rig.store->Dump(unordered, 60s)) == Outcomes{kOk});
}

}  // namespace ucm::testing
