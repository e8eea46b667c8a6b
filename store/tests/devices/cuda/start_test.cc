// How the CUDA device starts: it tests the copy paths in their fallback order, and pins as much as
// it can.
#include <set>
#include <sstream>

#include "devices/cuda/gpu_fixture.h"

namespace ucm::testing {

TEST_CASE("CUDA start-up: a path that is not there is an error only when forced") {
  StandInReset(kCuda12_4);
  REQUIRE(StartError(CudaCopy::kBatch) == Containing("12.8"));
  StandInBreak("cuModuleLoadData");
  REQUIRE(StartError(CudaCopy::kKernel) == Containing("cuModuleLoadData failed"));
  GpuFixture fixture({0, 1, CudaCopy::kAuto});
  REQUIRE(fixture.Describe() == StartingWith("cuda:0, plain copies (batched"));
  fixture.RequireRoundTrip();
}

TEST_CASE("CUDA start-up: the self-test catches each bad path") {
  for (CudaCopy path : kPaths) {
    CAPTURE(path);
    StandInReset(kCuda13);
    StandInCorrupt(FunctionOf(path));
    REQUIRE(StartError(path) == Containing("other bytes back"));
  }
}

TEST_CASE("CUDA start-up: goes on past a path that corrupts bytes or fails or hangs") {
  for (const auto& [fault, inject_fault] : {std::pair("wrong bytes"s, &StandInCorrupt),
                                            {"error", &StandInBreak},
                                            {"hang", &StandInHang}}) {
    CAPTURE(fault);
    {
      StandInReset(kCuda13);
      inject_fault("cuMemcpyBatchAsync");
      GpuFixture fixture(
          {.ordinal = 0, .streams = 2, .copy = CudaCopy::kAuto, .start_up_timeout = 3s});
      REQUIRE(fixture.Describe() == "cuda:0, kernel copies");
      fixture.RequireRoundTrip();
      REQUIRE(fixture.Notices() == Containing("the self-test of batch copies failed"));
    }
    RequireNoLeaks();
  }
}

TEST_CASE("CUDA start-up: never tries a batch where host addresses fault") {
  StandInReset(kCuda13);
  StandInSetAttribute(91, 0);
  GpuFixture fixture({0, 2, CudaCopy::kAuto});
  REQUIRE(fixture.Describe() == StartingWith("cuda:0, kernel copies"));
  fixture.RequireRoundTrip();
  REQUIRE(StandInCalls("cuMemcpyBatchAsync") == 0);
  REQUIRE(StartError(CudaCopy::kBatch) == Containing("WSL2"));
}

TEST_CASE("CUDA start-up: tests on mapped memory where the GPU has it") {
  for (const int has_it : {1, 0}) {
    CAPTURE(has_it);
    StandInReset(kCuda13);
    StandInSetAttribute(102, has_it);
    REQUIRE(StartError(CudaCopy::kAuto) == "");
    REQUIRE((StandInCalls("copy of mapped memory") > 0) == has_it);
    REQUIRE((StandInCalls("cuMemAlloc") == 0) == has_it);
    RequireNoLeaks();
  }
}

TEST_CASE("CUDA start-up: prefers the quicker path for each direction") {
  StandInReset(kCuda13);
  StandInBreak("cuModuleLoadData");
  StandInSlow("cuMemcpyBatchAsync", 100'000);
  StandInSlow("cuMemcpyDtoHAsync", 5'000);  // This call is made for each of 64 pages.
  const auto device = NewCudaDevice({0, 1, CudaCopy::kAuto, 60s, 64 << 10});
  REQUIRE(device->Describe() == "cuda:0, plain copies to load and batch copies to save");
}

TEST_CASE("CUDA start-up: a broken driver call is either survived or named in the error") {
  std::set<std::string> fatal;
  std::istringstream functions(StandInFunctions());
  for (std::string function; functions >> function;) {
    // Calls that free a resource are skipped, because the resource would count as a leak in every
    // later test.
    const auto names_function = [&](const char* part) { return function == Containing(part); };
    if (std::ranges::any_of(std::array{"Destroy", "Free", "Release", "Un", "Pop"}, names_function))
      continue;
    CAPTURE(function);
    StandInReset(kCuda13);
    StandInBreak(function.c_str());
    if (const std::string error = StartError(CudaCopy::kAuto); !error.empty()) {
      if (function != "cuGetProcAddress") REQUIRE(error == Containing(function + " failed"));
      fatal.insert(function);
    } else {
      GpuFixture({0, 2, CudaCopy::kAuto}).RequireRoundTrip();
    }
    RequireNoLeaks();
  }
  REQUIRE(fatal.contains("cuEventQuery"));
  REQUIRE(fatal.contains("cuMemcpyDtoHAsync"));
  REQUIRE_FALSE(fatal.contains("cuMemHostRegister"));
  REQUIRE_FALSE(fatal.contains("cuMemMap"));
}

TEST_CASE("CUDA start-up: does not wait for ever on any call") {
  for (const std::string function : {"cuInit", "cuStreamCreate", "cuMemcpyHtoDAsync"}) {
    CAPTURE(function);
    StandInReset(kCuda13);
    StandInHang(function.c_str());
    std::string error;
    try {
      NewCudaDevice(
          {.ordinal = 0, .streams = 2, .copy = CudaCopy::kAuto, .start_up_timeout = 600ms});
    } catch (const std::runtime_error& thrown) {
      error = thrown.what();
    }
    REQUIRE_EVENTUALLY(StandInCalls(function.c_str()) > 0);
    StandInHeal();
    REQUIRE(error == Containing("did not answer within 600 ms"));
    // The detached thread needs time to create its resources, which must not leak either.
    std::this_thread::sleep_for(100ms);
    RequireNoLeaks();
  }
}

TEST_CASE("CUDA start-up: pins in pieces and goes on with less") {
  constexpr size_t kPiece = 1 << 20, kTier = 3 * kPiece;
  for (CudaCopy path : kPaths) {
    CAPTURE(path);
    for (const size_t pieces : {3, 1, 0}) {
      CAPTURE(pieces);
      RequireNoLeaks();  // Earlier pins would count against the limit.
      StandInReset(kCuda13);
      // With this block size, some blocks lie across two pinned pieces.
      GpuFixture fixture({0, 2, path, 60s, 0, kPiece}, {380 << 10, 5});
      const size_t unpins = StandInCalls("cuMemHostUnregister");
      fixture.store.reset();
      REQUIRE_EVENTUALLY(StandInCalls("cuMemHostUnregister") == unpins + 2);
      StandInLimitPinning(kPiece, pieces * kPiece + kPiece / 2);
      fixture.cache_bytes = kTier;
      fixture.options.roots.clear();
      fixture.Reopen();
      fixture.store->Prepare(*fixture.memory);

      const auto [pinned, pageable] = fixture.memory->device()->pinning();
      REQUIRE(pinned == pieces * kPiece);
      REQUIRE(pageable == kTier - pinned);
      if (pageable > 0) {
        REQUIRE(fixture.Notices() == Containing("CUDA_ERROR_OUT_OF_MEMORY"));
      } else {
        REQUIRE(fixture.Notices() != Containing("CUDA_ERROR_OUT_OF_MEMORY"));
      }
      fixture.Compute(0, 0);
      for (size_t block : Range(6)) REQUIRE(fixture.Save(block, 0) == kOk);
      for (size_t block : Range(6)) {
        REQUIRE(fixture.Restore(block, block + 1) == kOk);
        REQUIRE(fixture.Slot(block + 1) == fixture.Slot(0));
      }
      REQUIRE((StandInCalls("pageable copy") > 0) == (pageable > 0));
      REQUIRE(DriverViolation() == "");
    }
  }
}

TEST_CASE("CUDA start-up: goes on when pinning hangs") {
  StandInReset(kCuda13);
  GpuFixture fixture(
      {.ordinal = 0, .streams = 2, .copy = CudaCopy::kBatch, .start_up_timeout = 2s});
  StandInHang("cuMemHostRegister");
  fixture.cache_bytes = 1 << 20;
  fixture.Reopen();
  fixture.store->Prepare(*fixture.memory);
  REQUIRE(fixture.Notices() == Containing("did not answer"));
  fixture.RequireRoundTrip();
}

}  // namespace ucm::testing
