// The CUDA device's copies, against the stand-in driver.
#include <cstring>

#include "devices/cuda/copy_kernel.h"
#include "devices/cuda/gpu_fixture.h"

namespace ucm::testing {

TEST(CudaEachForcedPathRoundTripsAndLeavesNothingBehind) {
  for (int version : {kFirstBatch, kNew}) {
    for (CudaCopy path : kPaths) {
      {
        GpuRig rig(version, path, {100, 50});
        const size_t before = StandInCalls(FunctionOf(path));
        CHECK(rig.RoundTrips() && StandInCalls(FunctionOf(path)) > before);
      }
      CHECK(NothingIsLeft());
    }
  }
}

TEST(CudaChoosesAPathByTheDriverAndTheRuns) {
  const auto calls_for_a_round_trip = [](int version, CudaCopy path, std::vector<size_t> sizes) {
    GpuRig rig(version, CudaCopy::kAuto, sizes);
    const size_t before = StandInCalls(FunctionOf(path));
    CHECK(rig.RoundTrips());
    return StandInCalls(FunctionOf(path)) - before;
  };
  const std::vector<size_t> small(64, 100), large(5, 256 << 10), many(2500, 24);
  CHECK(calls_for_a_round_trip(kNew, CudaCopy::kBatch, small) == 2);
  CHECK(calls_for_a_round_trip(kOld, CudaCopy::kKernel, small) == 2);
  CHECK(calls_for_a_round_trip(kNew, CudaCopy::kPlain, {100, 100}) == 2);
  CHECK(calls_for_a_round_trip(kNew, CudaCopy::kPlain, large) == 5);
  CHECK(calls_for_a_round_trip(kNew, CudaCopy::kBatch, many) == 6);
  CHECK(calls_for_a_round_trip(kOld, CudaCopy::kKernel, many) == 2);
  const std::vector<size_t> fifty_thousand(50'000, 3);
  CHECK(calls_for_a_round_trip(kNew, CudaCopy::kBatch, fifty_thousand) == 2 * 49);
  CHECK(calls_for_a_round_trip(kOld, CudaCopy::kKernel, fifty_thousand) == 2 * 7);
}

TEST(CudaCopiesWaitForTheEnginesCompute) {
  GpuRig rig(kNew, CudaCopy::kAuto);
  rig.Compute(0, 5);
  Transfer unordered = rig.Moving(6, 0);
  unordered.after = nullptr;
  Await(rig.store->Dump(unordered, 60s));
  CHECK(rig.Slot(0) != rig.Image(5));  // so without a fence, this test would go red

  CHECK(rig.Save(5, 0) == kOk);
  rig.Compute(1, 9);  // the block's last owner is still writing to it
  CHECK(rig.Restore(5, 1) == kOk && rig.Save(7, 2) == kOk);
  CHECK(rig.Slot(1) == rig.Image(5) && !*StandInViolation());
}

TEST(CudaTransfersLeaveAGraphCaptureAlone) {
  GpuRig rig(kNew, CudaCopy::kAuto);
  StandInCapture(true, false);
  CHECK(rig.RoundTrips());
  StandInCapture(true, true);
  CHECK(Throws<std::runtime_error>([&] { rig.Save(1, 0); }) && !*StandInViolation());
  StandInCapture(false, false);
}

TEST(CudaAFailedCopyFailsItsBlockAndLeavesNothingInFlight) {
  const std::tuple<CudaCopy, const char*, int> faults[] = {
      {CudaCopy::kPlain, "cuMemcpyHtoDAsync", 3},  {CudaCopy::kBatch, "cuMemcpyBatchAsync", 0},
      {CudaCopy::kKernel, "cuLaunchKernel", 0},    {CudaCopy::kBatch, "cuEventRecord", 1},
      {CudaCopy::kBatch, "cuEventSynchronize", 0}, {CudaCopy::kBatch, "cuEventQuery", 0},
      {CudaCopy::kBatch, "cuEventCreate", 0},      {CudaCopy::kBatch, "cuEventRecord", 0}};
  for (const auto& [path, function, skip] : faults) {
    GpuRig rig(kNew, path);
    CHECK(rig.RoundTrips());
    StandInFail(function, skip);
    const auto task = rig.store->Load(rig.Moving(5, 2), 60s);
    CHECK(Await(task) == Outcomes{kFailed} && task->Error().starts_with(function));
    CHECK(StandInQueuedCopies() == 0);
    CHECK(rig.Restore(5, 3) == kOk && rig.Slot(3) == rig.Image(5) && !*StandInViolation());
  }
}

TEST(CudaAPathThatFailsWhileServingGivesWayToTheNext) {
  GpuRig rig(kNew, CudaCopy::kAuto);
  StandInBreak("cuMemcpyBatchAsync");
  const size_t before = StandInCalls("cuMemcpyBatchAsync");
  CHECK(rig.RoundTrips() && StandInCalls("cuMemcpyBatchAsync") == before + 1);
  CHECK(rig.Noticed("CUDA_ERROR_UNKNOWN; kernel copies take the place of batch copies"));

  StandInBreak("cuLaunchKernel");
  StandInBreak("cuMemcpyHtoDAsync");
  CHECK(rig.Restore(5, 2) == kFailed && StandInQueuedCopies() == 0);
}

TEST(CudaASaveThatFailsToCopyStoresNothing) {
  GpuRig rig(kNew, CudaCopy::kPlain);
  StandInFail("cuMemcpyDtoHAsync", 2);
  CHECK(rig.Save(1, 0) == kFailed && rig.Files().empty());
}

TEST(CudaManyBlocksShareAFewStreamsAndPinNothingMore) {
  GpuRig rig(kNew, CudaCopy::kKernel);
  const size_t pins = StandInCalls("cuMemHostRegister"), streams = StandInCalls("cuStreamCreate");
  std::vector<std::shared_ptr<Task>> tasks;
  for (size_t slot : Range(4)) rig.Compute(slot, slot);
  for (size_t block : Range(60))
    tasks.push_back(rig.store->Dump(rig.Moving(block, block % 4), 60s));
  for (const auto& task : tasks) CHECK(Await(task) == Outcomes{kOk});
  tasks.clear();
  for (size_t slot : Range(4))
    tasks.push_back(rig.store->Load(rig.Moving(56 + slot, 4 + slot), 60s));
  for (size_t slot : Range(4))
    CHECK(Await(tasks[slot])[0] == kOk && rig.Slot(4 + slot) == rig.Image(slot));
  CHECK(StandInCalls("cuMemHostRegister") == pins && StandInCalls("cuStreamCreate") == streams);
  CHECK(!*StandInViolation());
}

TEST(CudaBlocksThatQueueUpShareOneWait) {
  StandInReset(kNew);
  GpuRig rig({0, 1, CudaCopy::kBatch, 60s});
  rig.cache_bytes = 64 << 20;
  rig.options.roots.clear();
  rig.Reopen();
  rig.store->Prepare(*rig.memory);
  CHECK(rig.RoundTrips());
  Transfer transfer = rig.Moving(5, 0);
  transfer.hashes.resize(500, HashOf(5));
  transfer.slots.resize(500, 2);
  StandInHang("cuMemcpyBatchAsync");
  const size_t waits = StandInCalls("cuEventSynchronize");
  const auto task = rig.store->Load(transfer, 60s);
  // A prefetch goes through the same threads, and needs no copy.
  Await(rig.store->Prefetch({rig.partition, {HashOf(5)}, rig.memory, {}}, 60s));
  StandInHeal();
  CHECK(Await(task) == Outcomes(500, kOk) && rig.Slot(2) == rig.Image(5));
  CHECK(StandInCalls("cuEventSynchronize") - waits <= 3);
}

TEST(CudaTheKernelCopiesEachByteAndNoOtherOnAnyGrid) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    alignas(16) std::array<unsigned char, 8192> from, to{}, expected{};
    for (auto& byte : from) byte = static_cast<unsigned char>(random() % 255 + 1);
    std::vector<cuda::Move> moves;
    for (size_t at = 0; at + 1024 <= to.size() && random() % 9; at += 1024) {
      const size_t size = random() % 900, skew = random() % 2 * (random() % 17);
      const size_t source = random() % 7000 & (random() % 2 ? ~15u : ~0u);
      std::memcpy(&expected[at + skew], &from[source], size);
      moves.push_back({reinterpret_cast<uint64_t>(&to[at + skew]),
                       reinterpret_cast<uint64_t>(&from[source]), size});
    }
    const auto blocks = static_cast<uint32_t>(1 + random() % 5);
    const auto threads = static_cast<uint32_t>(1 + random() % 70);
    for (uint32_t i = 0; i < blocks * threads; ++i) {
      cuda::CopyMoves(moves.data(), static_cast<uint32_t>(moves.size()),
                      {i / threads, blocks, i % threads, threads});
    }
    CHECK(to == expected);
  }
}

}  // namespace ucm::testing
