// The CUDA device's copies, against the stand-in driver.
#include <cstring>

#include "devices/cuda/copy_kernel.h"
#include "devices/cuda/gpu_fixture.h"

namespace ucm::testing {

TEST(CudaEachForcedPathRoundTripsAndLeavesNothingBehind) {
  for (int version : {kCuda12_8, kCuda13}) {
    for (CudaCopy path : kPaths) {
      {
        GpuFixture fixture(version, path, {100, 50});
        const size_t before = StandInCalls(FunctionOf(path));
        CHECK(fixture.RoundTrips() && StandInCalls(FunctionOf(path)) > before);
      }
      CHECK(NothingLeaks());
    }
  }
}

TEST(CudaChoosesAPathByTheDriverAndTheRuns) {
  const auto calls_for_a_round_trip = [](int version, CudaCopy path, std::vector<size_t> sizes) {
    GpuFixture fixture(version, CudaCopy::kAuto, sizes);
    const size_t before = StandInCalls(FunctionOf(path));
    CHECK(fixture.RoundTrips());
    return StandInCalls(FunctionOf(path)) - before;
  };
  const std::vector<size_t> small(64, 100), large(5, 256 << 10), many(2500, 24);
  CHECK(calls_for_a_round_trip(kCuda13, CudaCopy::kBatch, small) == 2);
  CHECK(calls_for_a_round_trip(kCuda12_4, CudaCopy::kKernel, small) == 2);
  CHECK(calls_for_a_round_trip(kCuda13, CudaCopy::kPlain, {100, 100}) == 2);
  CHECK(calls_for_a_round_trip(kCuda13, CudaCopy::kPlain, large) == 5);
  CHECK(calls_for_a_round_trip(kCuda13, CudaCopy::kBatch, many) == 6);
  CHECK(calls_for_a_round_trip(kCuda12_4, CudaCopy::kKernel, many) == 2);
  const std::vector<size_t> fifty_thousand(50'000, 3);
  CHECK(calls_for_a_round_trip(kCuda13, CudaCopy::kBatch, fifty_thousand) == 2 * 49);
  CHECK(calls_for_a_round_trip(kCuda12_4, CudaCopy::kKernel, fifty_thousand) == 2 * 7);
}

TEST(CudaCopiesWaitForTheEnginesCompute) {
  GpuFixture fixture(kCuda13, CudaCopy::kAuto);
  fixture.Compute(0, 5);
  Transfer unordered = fixture.TransferOf(6, 0);
  unordered.after = nullptr;
  Await(fixture.store->Dump(unordered, 60s));
  CHECK(fixture.Slot(0) != fixture.Image(5));  // so without a fence, this test would go red

  CHECK(fixture.Save(5, 0) == kOk);
  fixture.Compute(1, 9);  // the block's last owner is still writing to it
  CHECK(fixture.Restore(5, 1) == kOk && fixture.Save(7, 2) == kOk);
  CHECK(fixture.Slot(1) == fixture.Image(5) && !*StandInViolation());
}

TEST(CudaTransfersLeaveAGraphCaptureAlone) {
  GpuFixture fixture(kCuda13, CudaCopy::kAuto);
  StandInCapture(true, false);
  CHECK(fixture.RoundTrips());
  StandInCapture(true, true);
  CHECK(Throws<std::runtime_error>([&] { fixture.Save(1, 0); }) && !*StandInViolation());
  StandInCapture(false, false);
}

TEST(CudaAFailedCopyFailsItsBlockAndLeavesNothingInFlight) {
  const std::tuple<CudaCopy, const char*, int> faults[] = {
      {CudaCopy::kPlain, "cuMemcpyHtoDAsync", 3},  {CudaCopy::kBatch, "cuMemcpyBatchAsync", 0},
      {CudaCopy::kKernel, "cuLaunchKernel", 0},    {CudaCopy::kBatch, "cuEventRecord", 1},
      {CudaCopy::kBatch, "cuEventSynchronize", 0}, {CudaCopy::kBatch, "cuEventQuery", 0},
      {CudaCopy::kBatch, "cuEventCreate", 0},      {CudaCopy::kBatch, "cuEventRecord", 0}};
  for (const auto& [path, function, skip] : faults) {
    GpuFixture fixture(kCuda13, path);
    CHECK(fixture.RoundTrips());
    StandInFail(function, skip);
    const auto task = fixture.store->Load(fixture.TransferOf(5, 2), 60s);
    CHECK(Await(task) == Outcomes{kFailed} && task->Error().starts_with(function));
    CHECK(StandInQueuedCopies() == 0);
    CHECK(fixture.Restore(5, 3) == kOk && fixture.Slot(3) == fixture.Image(5) &&
          !*StandInViolation());
  }
}

TEST(CudaAPathThatFailsWhileServingGivesWayToTheNext) {
  GpuFixture fixture(kCuda13, CudaCopy::kAuto);
  StandInBreak("cuMemcpyBatchAsync");
  const size_t before = StandInCalls("cuMemcpyBatchAsync");
  CHECK(fixture.RoundTrips() && StandInCalls("cuMemcpyBatchAsync") == before + 1);
  CHECK(fixture.Noticed("CUDA_ERROR_UNKNOWN; kernel copies take the place of batch copies"));

  StandInBreak("cuLaunchKernel");
  StandInBreak("cuMemcpyHtoDAsync");
  CHECK(fixture.Restore(5, 2) == kFailed && StandInQueuedCopies() == 0);
}

TEST(CudaASaveThatFailsToCopyStoresNothing) {
  GpuFixture fixture(kCuda13, CudaCopy::kPlain);
  StandInFail("cuMemcpyDtoHAsync", 2);
  CHECK(fixture.Save(1, 0) == kFailed && fixture.Files().empty());
}

TEST(CudaManyBlocksShareAFewStreamsAndPinNothingMore) {
  GpuFixture fixture(kCuda13, CudaCopy::kKernel);
  const size_t pins = StandInCalls("cuMemHostRegister"), streams = StandInCalls("cuStreamCreate");
  std::vector<std::shared_ptr<Task>> tasks;
  for (size_t slot : Range(4)) fixture.Compute(slot, slot);
  for (size_t block : Range(60))
    tasks.push_back(fixture.store->Dump(fixture.TransferOf(block, block % 4), 60s));
  for (const auto& task : tasks) CHECK(Await(task) == Outcomes{kOk});
  tasks.clear();
  for (size_t slot : Range(4))
    tasks.push_back(fixture.store->Load(fixture.TransferOf(56 + slot, 4 + slot), 60s));
  for (size_t slot : Range(4))
    CHECK(Await(tasks[slot])[0] == kOk && fixture.Slot(4 + slot) == fixture.Image(slot));
  CHECK(StandInCalls("cuMemHostRegister") == pins && StandInCalls("cuStreamCreate") == streams);
  CHECK(!*StandInViolation());
}

TEST(CudaBlocksThatQueueUpShareOneWait) {
  StandInReset(kCuda13);
  GpuFixture fixture({0, 1, CudaCopy::kBatch, 60s});
  fixture.cache_bytes = 64 << 20;
  fixture.options.roots.clear();
  fixture.Reopen();
  fixture.store->Prepare(*fixture.memory);
  CHECK(fixture.RoundTrips());
  Transfer transfer = fixture.TransferOf(5, 0);
  transfer.hashes.resize(500, HashOf(5));
  transfer.slots.resize(500, 2);
  StandInHang("cuMemcpyBatchAsync");
  const size_t waits = StandInCalls("cuEventSynchronize");
  const auto task = fixture.store->Load(transfer, 60s);
  // A prefetch goes through the same threads, and needs no copy.
  Await(fixture.store->Prefetch({fixture.partition, {HashOf(5)}, fixture.memory, {}}, 60s));
  StandInHeal();
  CHECK(Await(task) == Outcomes(500, kOk) && fixture.Slot(2) == fixture.Image(5));
  CHECK(StandInCalls("cuEventSynchronize") - waits <= 3);
}

TEST(CudaTheKernelCopiesEachByteAndNoOtherOnAnyGrid) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    alignas(16) std::array<unsigned char, 8192> from, to{}, expected{};
    for (auto& byte : from) byte = static_cast<unsigned char>(random() % 255 + 1);
    std::vector<cuda::CopyOp> ops;
    for (size_t at = 0; at + 1024 <= to.size() && random() % 9; at += 1024) {
      const size_t size = random() % 900, skew = random() % 2 * (random() % 17);
      const size_t source = random() % 7000 & (random() % 2 ? ~15u : ~0u);
      std::memcpy(&expected[at + skew], &from[source], size);
      ops.push_back({reinterpret_cast<uint64_t>(&to[at + skew]),
                     reinterpret_cast<uint64_t>(&from[source]), size});
    }
    const auto blocks = static_cast<uint32_t>(1 + random() % 5);
    const auto threads = static_cast<uint32_t>(1 + random() % 70);
    for (uint32_t i = 0; i < blocks * threads; ++i) {
      cuda::RunCopyOps(ops.data(), static_cast<uint32_t>(ops.size()),
                       {i / threads, blocks, i % threads, threads});
    }
    CHECK(to == expected);
  }
}

}  // namespace ucm::testing
