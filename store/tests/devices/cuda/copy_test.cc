// The CUDA device's copies, tested against the stand-in driver.
#include <cstring>

#include "devices/cuda/copy_kernel.h"
#include "devices/cuda/gpu_fixture.h"

namespace ucm::testing {

TEST_CASE("CUDA: each forced path round trips and leaves nothing behind") {
  for (int version : {kCuda12_8, kCuda13}) {
    CAPTURE(version);
    for (CudaCopy path : kPaths) {
      CAPTURE(path);
      {
        GpuFixture fixture(version, path, {100, 50});
        const size_t before = StandInCalls(FunctionOf(path));
        fixture.RequireRoundTrip();
        REQUIRE(StandInCalls(FunctionOf(path)) > before);
      }
      RequireNoLeaks();
    }
  }
}

TEST_CASE("CUDA: chooses a path by the driver and the runs") {
  const auto calls_for_a_round_trip = [](int version, CudaCopy path, std::vector<size_t> sizes) {
    GpuFixture fixture(version, CudaCopy::kAuto, sizes);
    const size_t before = StandInCalls(FunctionOf(path));
    fixture.RequireRoundTrip();
    return StandInCalls(FunctionOf(path)) - before;
  };
  const std::vector<size_t> small(64, 100), large(5, 256 << 10), many(2500, 24);
  REQUIRE(calls_for_a_round_trip(kCuda13, CudaCopy::kBatch, small) == 2);
  REQUIRE(calls_for_a_round_trip(kCuda12_4, CudaCopy::kKernel, small) == 2);
  REQUIRE(calls_for_a_round_trip(kCuda13, CudaCopy::kPlain, {100, 100}) == 2);
  REQUIRE(calls_for_a_round_trip(kCuda13, CudaCopy::kPlain, large) == 5);
  REQUIRE(calls_for_a_round_trip(kCuda13, CudaCopy::kBatch, many) == 6);
  REQUIRE(calls_for_a_round_trip(kCuda12_4, CudaCopy::kKernel, many) == 2);
  const std::vector<size_t> fifty_thousand(50'000, 3);
  REQUIRE(calls_for_a_round_trip(kCuda13, CudaCopy::kBatch, fifty_thousand) == 2 * 49);
  REQUIRE(calls_for_a_round_trip(kCuda12_4, CudaCopy::kKernel, fifty_thousand) == 2 * 7);
}

TEST_CASE("CUDA: copies wait for the engine's compute") {
  GpuFixture fixture(kCuda13, CudaCopy::kAuto);
  fixture.Compute(0, 5);
  Transfer unordered = fixture.TransferOf(6, 0);
  unordered.after = nullptr;
  Await(fixture.store->Dump(unordered, 60s));
  REQUIRE(fixture.Slot(0) != fixture.Image(5));  // Without a fence, the compute has not run.

  REQUIRE(fixture.Save(5, 0) == kOk);
  fixture.Compute(1, 9);  // The slot's previous owner is still writing to it.
  REQUIRE(fixture.Restore(5, 1) == kOk);
  REQUIRE(fixture.Save(7, 2) == kOk);
  REQUIRE(fixture.Slot(1) == fixture.Image(5));
  REQUIRE(DriverViolation() == "");
}

TEST_CASE("CUDA: transfers leave a graph capture alone") {
  GpuFixture fixture(kCuda13, CudaCopy::kAuto);
  StandInCapture(true, false);
  fixture.RequireRoundTrip();
  StandInCapture(true, true);
  REQUIRE_THROWS_AS(fixture.Save(1, 0), std::runtime_error);
  REQUIRE(DriverViolation() == "");
  StandInCapture(false, false);
}

TEST_CASE("CUDA: a failed copy fails its block and leaves nothing in flight") {
  const std::tuple<CudaCopy, std::string, int> faults[] = {
      {CudaCopy::kPlain, "cuMemcpyHtoDAsync", 3},  {CudaCopy::kBatch, "cuMemcpyBatchAsync", 0},
      {CudaCopy::kKernel, "cuLaunchKernel", 0},    {CudaCopy::kBatch, "cuEventRecord", 1},
      {CudaCopy::kBatch, "cuEventSynchronize", 0}, {CudaCopy::kBatch, "cuEventQuery", 0},
      {CudaCopy::kBatch, "cuEventCreate", 0},      {CudaCopy::kBatch, "cuEventRecord", 0}};
  for (const auto& [path, function, skip] : faults) {
    CAPTURE(function);
    CAPTURE(skip);
    GpuFixture fixture(kCuda13, path);
    fixture.RequireRoundTrip();
    StandInFail(function.c_str(), skip);
    const auto task = fixture.store->Load(fixture.TransferOf(5, 2), 60s);
    REQUIRE(Await(task) == Outcomes{kFailed});
    REQUIRE(task->Error() == StartingWith(function));
    REQUIRE(StandInQueuedCopies() == 0);
    REQUIRE(fixture.Restore(5, 3) == kOk);
    REQUIRE(fixture.Slot(3) == fixture.Image(5));
    REQUIRE(DriverViolation() == "");
  }
}

TEST_CASE("CUDA: a path that fails while serving gives way to the next") {
  GpuFixture fixture(kCuda13, CudaCopy::kAuto);
  StandInBreak("cuMemcpyBatchAsync");
  const size_t before = StandInCalls("cuMemcpyBatchAsync");
  fixture.RequireRoundTrip();
  REQUIRE(StandInCalls("cuMemcpyBatchAsync") == before + 1);
  REQUIRE(fixture.Notices() ==
          Containing("CUDA_ERROR_UNKNOWN; kernel copies take the place of batch copies"));

  StandInBreak("cuLaunchKernel");
  StandInBreak("cuMemcpyHtoDAsync");
  REQUIRE(fixture.Restore(5, 2) == kFailed);
  REQUIRE(StandInQueuedCopies() == 0);
}

TEST_CASE("CUDA: a save that fails to copy stores nothing") {
  GpuFixture fixture(kCuda13, CudaCopy::kPlain);
  StandInFail("cuMemcpyDtoHAsync", 2);
  REQUIRE(fixture.Save(1, 0) == kFailed);
  REQUIRE(fixture.Files().size() == 0);
}

TEST_CASE("CUDA: many blocks share a few streams and pin nothing more") {
  GpuFixture fixture(kCuda13, CudaCopy::kKernel);
  const size_t pins = StandInCalls("cuMemHostRegister"), streams = StandInCalls("cuStreamCreate");
  std::vector<std::shared_ptr<Task>> tasks;
  for (size_t slot : Range(4)) fixture.Compute(slot, slot);
  for (size_t block : Range(60))
    tasks.push_back(fixture.store->Dump(fixture.TransferOf(block, block % 4), 60s));
  for (const auto& task : tasks) REQUIRE(Await(task) == Outcomes{kOk});
  tasks.clear();
  for (size_t slot : Range(4))
    tasks.push_back(fixture.store->Load(fixture.TransferOf(56 + slot, 4 + slot), 60s));
  for (size_t slot : Range(4)) {
    REQUIRE(Await(tasks[slot])[0] == kOk);
    REQUIRE(fixture.Slot(4 + slot) == fixture.Image(slot));
  }
  REQUIRE(StandInCalls("cuMemHostRegister") == pins);
  REQUIRE(StandInCalls("cuStreamCreate") == streams);
  REQUIRE(DriverViolation() == "");
}

TEST_CASE("CUDA: blocks that queue up share one wait") {
  StandInReset(kCuda13);
  GpuFixture fixture({0, 1, CudaCopy::kBatch, 60s});
  fixture.cache_bytes = 64 << 20;
  fixture.options.roots.clear();
  fixture.Reopen();
  fixture.store->Prepare(*fixture.memory);
  fixture.RequireRoundTrip();
  Transfer transfer = fixture.TransferOf(5, 0);
  transfer.hashes.resize(500, HashOf(5));
  transfer.slots.resize(500, 2);
  StandInHang("cuMemcpyBatchAsync");
  const size_t waits = StandInCalls("cuEventSynchronize");
  const auto task = fixture.store->Load(transfer, 60s);
  // The prefetch needs no copy but uses the same threads, so it ends once they have taken all the
  // loads.
  Await(fixture.store->Prefetch({{fixture.partition, {HashOf(5)}}, fixture.memory, {}}, 60s));
  StandInHeal();
  REQUIRE(Await(task) == Outcomes(500, kOk));
  REQUIRE(fixture.Slot(2) == fixture.Image(5));
  REQUIRE(StandInCalls("cuEventSynchronize") - waits <= 3);
}

TEST_CASE("CUDA: the kernel copies each byte and no other on any grid") {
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
    REQUIRE(to == expected);
  }
}

}  // namespace ucm::testing
