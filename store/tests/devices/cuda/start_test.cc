// How the CUDA device starts: down the ladder of copy paths, and with as much pinned as can be.
#include <set>
#include <sstream>

#include "devices/cuda/gpu_fixture.h"

namespace ucm::testing {

TEST(CudaStartAPathThatIsNotThereIsAnErrorOnlyWhenForced) {
  StandInReset(kCuda12_4);
  CHECK(Has(StartError(CudaCopy::kBatch), "12.8"));
  StandInBreak("cuModuleLoadData");
  CHECK(Has(StartError(CudaCopy::kKernel), "cuModuleLoadData failed"));
  GpuFixture fixture({0, 1, CudaCopy::kAuto});
  CHECK(fixture.Describe().starts_with("cuda:0, plain copies (batched") && fixture.RoundTrips());
}

TEST(CudaStartTheSelfTestCatchesEachBadPath) {
  for (CudaCopy path : kPaths) {
    StandInReset(kCuda13);
    StandInCorrupt(FunctionOf(path));
    CHECK(Has(StartError(path), "other bytes back"));
  }
}

TEST(CudaStartGoesOnPastAPathThatIsWrongFailsOrHangs) {
  for (const auto inject_fault : {StandInCorrupt, StandInBreak, StandInHang}) {
    {
      StandInReset(kCuda13);
      inject_fault("cuMemcpyBatchAsync");
      GpuFixture fixture(
          {.ordinal = 0, .streams = 2, .copy = CudaCopy::kAuto, .start_up_timeout = 3s});
      CHECK(fixture.Describe() == "cuda:0, kernel copies" && fixture.RoundTrips());
      CHECK(fixture.Noticed("the self-test of batch copies failed"));
    }
    CHECK(NothingLeaks());
  }
}

TEST(CudaStartNeverTriesABatchWhereHostAddressesFault) {
  StandInReset(kCuda13);
  StandInSetAttribute(91, 0);
  GpuFixture fixture({0, 2, CudaCopy::kAuto});
  CHECK(fixture.Describe().starts_with("cuda:0, kernel copies") && fixture.RoundTrips());
  CHECK(StandInCalls("cuMemcpyBatchAsync") == 0 && Has(StartError(CudaCopy::kBatch), "WSL2"));
}

TEST(CudaStartTestsOnMappedMemoryWhereTheGpuHasIt) {
  for (const int has_it : {1, 0}) {
    StandInReset(kCuda13);
    StandInSetAttribute(102, has_it);
    CHECK(StartError(CudaCopy::kAuto).empty());
    CHECK((StandInCalls("copy of mapped memory") > 0) == has_it);
    CHECK((StandInCalls("cuMemAlloc") == 0) == has_it && NothingLeaks());
  }
}

TEST(CudaStartPrefersTheQuickerPathForEachDirection) {
  StandInReset(kCuda13);
  StandInBreak("cuModuleLoadData");
  StandInSlow("cuMemcpyBatchAsync", 100'000);
  StandInSlow("cuMemcpyDtoHAsync", 5'000);  // for each of 64 pages
  const auto device = NewCudaDevice({0, 1, CudaCopy::kAuto, 60s, 64 << 10});
  CHECK(device->Describe() == "cuda:0, plain copies to load and batch copies to save");
}

TEST(CudaStartWithAnyCallBrokenEitherWorksOrNamesIt) {
  std::set<std::string> fatal;
  std::istringstream functions(StandInFunctions());
  for (std::string function; functions >> function;) {
    // A resource that could not be destroyed would count as a leak in every later test.
    if (Has(function, "Destroy") || Has(function, "Free") || Has(function, "Release") ||
        Has(function, "Un") || Has(function, "Pop")) {
      continue;
    }
    StandInReset(kCuda13);
    StandInBreak(function.c_str());
    if (const std::string error = StartError(CudaCopy::kAuto); !error.empty()) {
      CHECK(Has(error, function + " failed") || function == "cuGetProcAddress");
      fatal.insert(function);
    } else {
      CHECK(GpuFixture({0, 2, CudaCopy::kAuto}).RoundTrips());
    }
    CHECK(NothingLeaks());
  }
  CHECK(fatal.contains("cuEventQuery") && fatal.contains("cuMemcpyDtoHAsync"));
  CHECK(!fatal.contains("cuMemHostRegister") && !fatal.contains("cuMemMap"));
}

TEST(CudaStartDoesNotWaitForEverOnAnyCall) {
  for (const char* function : {"cuInit", "cuStreamCreate", "cuMemcpyHtoDAsync"}) {
    StandInReset(kCuda13);
    StandInHang(function);
    std::string error;
    try {
      NewCudaDevice(
          {.ordinal = 0, .streams = 2, .copy = CudaCopy::kAuto, .start_up_timeout = 600ms});
    } catch (const std::runtime_error& thrown) {
      error = thrown.what();
    }
    CHECK(Eventually([&] { return StandInCalls(function) > 0; }));
    StandInHeal();
    CHECK(Has(error, "did not answer within 600 ms"));
    std::this_thread::sleep_for(100ms);  // for the thread that was left behind to take resources
    CHECK(NothingLeaks());
  }
}

TEST(CudaStartPinsInPiecesAndGoesOnWithLess) {
  constexpr size_t kPiece = 1 << 20, kTier = 3 * kPiece;
  for (CudaCopy path : kPaths) {
    for (const size_t pieces : {3, 1, 0}) {
      CHECK(NothingLeaks());  // earlier pins would count against the limit
      StandInReset(kCuda13);
      GpuFixture fixture({0, 2, path, 60s, 0, kPiece},
                         {380 << 10, 5});  // some blocks lie across two pieces
      const size_t unpins = StandInCalls("cuMemHostUnregister");
      fixture.store.reset();
      CHECK(Eventually([&] { return StandInCalls("cuMemHostUnregister") == unpins + 2; }));
      StandInLimitPinning(kPiece, pieces * kPiece + kPiece / 2);
      fixture.cache_bytes = kTier;
      fixture.options.roots.clear();
      fixture.Reopen();
      fixture.store->Prepare(*fixture.memory);

      const auto [pinned, pageable] = fixture.memory->device()->pinning();
      CHECK(pinned == pieces * kPiece && pageable == kTier - pinned);
      CHECK(fixture.Noticed("CUDA_ERROR_OUT_OF_MEMORY") == (pageable > 0));
      fixture.Compute(0, 0);
      for (size_t block : Range(6)) CHECK(fixture.Save(block, 0) == kOk);
      for (size_t block : Range(6)) {
        CHECK(fixture.Restore(block, block + 1) == kOk &&
              fixture.Slot(block + 1) == fixture.Slot(0));
      }
      CHECK((StandInCalls("pageable copy") > 0) == (pageable > 0) && !*StandInViolation());
    }
  }
}

TEST(CudaStartGoesOnWhenPinningHangs) {
  StandInReset(kCuda13);
  GpuFixture fixture(
      {.ordinal = 0, .streams = 2, .copy = CudaCopy::kBatch, .start_up_timeout = 2s});
  StandInHang("cuMemHostRegister");
  fixture.cache_bytes = 1 << 20;
  fixture.Reopen();
  fixture.store->Prepare(*fixture.memory);
  CHECK(fixture.Noticed("did not answer") && fixture.RoundTrips());
}

}  // namespace ucm::testing
