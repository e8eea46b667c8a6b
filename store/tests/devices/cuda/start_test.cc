// How the CUDA device starts: down the ladder of copy paths, and with as much pinned as can be.
#include <set>
#include <sstream>

#include "devices/cuda/gpu_fixture.h"

namespace ucm::testing {

TEST(CudaStartAPathThatIsNotThereIsAnErrorOnlyWhenForced) {
  StandInReset(kOld);
  CHECK(Has(StartError(CudaCopy::kBatch), "12.8"));
  StandInBreak("cuModuleLoadData");
  CHECK(Has(StartError(CudaCopy::kKernel), "cuModuleLoadData failed"));
  GpuRig rig({0, 1, CudaCopy::kAuto});
  CHECK(rig.Describe().starts_with("cuda:0, plain copies (batched") && rig.RoundTrips());
}

TEST(CudaStartTheSelfTestCatchesEachBadPath) {
  for (CudaCopy path : kPaths) {
    StandInReset(kNew);
    StandInCorrupt(FunctionOf(path));
    CHECK(Has(StartError(path), "other bytes back"));
  }
}

TEST(CudaStartGoesOnPastAPathThatIsWrongFailsOrHangs) {
  for (const auto spoil : {StandInCorrupt, StandInBreak, StandInHang}) {
    {
      StandInReset(kNew);
      spoil("cuMemcpyBatchAsync");
      GpuRig rig({.ordinal = 0, .streams = 2, .copy = CudaCopy::kAuto, .start_up_timeout = 3s});
      CHECK(rig.Describe() == "cuda:0, kernel copies" && rig.RoundTrips());
      CHECK(rig.Noticed("the self-test of batch copies failed"));
    }
    CHECK(NothingIsLeft());
  }
}

TEST(CudaStartNeverTriesABatchWhereHostAddressesFault) {
  StandInReset(kNew);
  StandInSetAttribute(91, 0);
  GpuRig rig({0, 2, CudaCopy::kAuto});
  CHECK(rig.Describe().starts_with("cuda:0, kernel copies") && rig.RoundTrips());
  CHECK(StandInCalls("cuMemcpyBatchAsync") == 0 && Has(StartError(CudaCopy::kBatch), "WSL2"));
}

TEST(CudaStartTestsOnMappedMemoryWhereTheGpuHasIt) {
  for (const int has_it : {1, 0}) {
    StandInReset(kNew);
    StandInSetAttribute(102, has_it);
    CHECK(StartError(CudaCopy::kAuto).empty());
    CHECK((StandInCalls("copy of mapped memory") > 0) == has_it);
    CHECK((StandInCalls("cuMemAlloc") == 0) == has_it && NothingIsLeft());
  }
}

TEST(CudaStartPrefersTheQuickerPathForEachDirection) {
  StandInReset(kNew);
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
    StandInReset(kNew);
    StandInBreak(function.c_str());
    if (const std::string error = StartError(CudaCopy::kAuto); !error.empty()) {
      CHECK(Has(error, function + " failed") || function == "cuGetProcAddress");
      fatal.insert(function);
    } else {
      CHECK(GpuRig({0, 2, CudaCopy::kAuto}).RoundTrips());
    }
    CHECK(NothingIsLeft());
  }
  CHECK(fatal.contains("cuEventQuery") && fatal.contains("cuMemcpyDtoHAsync"));
  CHECK(!fatal.contains("cuMemHostRegister") && !fatal.contains("cuMemMap"));
}

TEST(CudaStartDoesNotWaitForEverOnAnyCall) {
  for (const char* function : {"cuInit", "cuStreamCreate", "cuMemcpyHtoDAsync"}) {
    StandInReset(kNew);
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
    CHECK(NothingIsLeft());
  }
}

TEST(CudaStartPinsInPiecesAndGoesOnWithLess) {
  constexpr size_t kPiece = 1 << 20, kTier = 3 * kPiece;
  for (CudaCopy path : kPaths) {
    for (const size_t pieces : {3, 1, 0}) {
      CHECK(NothingIsLeft());  // earlier pins would count against the limit
      StandInReset(kNew);
      GpuRig rig({0, 2, path, 60s, 0, kPiece},
                 {380 << 10, 5});  // some blocks lie across two pieces
      const size_t unpins = StandInCalls("cuMemHostUnregister");
      rig.store.reset();
      CHECK(Eventually([&] { return StandInCalls("cuMemHostUnregister") == unpins + 2; }));
      StandInLimitPinning(kPiece, pieces * kPiece + kPiece / 2);
      rig.cache_bytes = kTier;
      rig.options.roots.clear();
      rig.Reopen();
      rig.store->Prepare(*rig.memory);

      const auto [pinned, pageable] = rig.memory->device()->pinning();
      CHECK(pinned == pieces * kPiece && pageable == kTier - pinned);
      CHECK(rig.Noticed("CUDA_ERROR_OUT_OF_MEMORY") == (pageable > 0));
      rig.Compute(0, 0);
      for (size_t block : Range(6)) CHECK(rig.Save(block, 0) == kOk);
      for (size_t block : Range(6)) {
        CHECK(rig.Restore(block, block + 1) == kOk && rig.Slot(block + 1) == rig.Slot(0));
      }
      CHECK((StandInCalls("pageable copy") > 0) == (pageable > 0) && !*StandInViolation());
    }
  }
}

TEST(CudaStartGoesOnWhenPinningHangs) {
  StandInReset(kNew);
  GpuRig rig({.ordinal = 0, .streams = 2, .copy = CudaCopy::kBatch, .start_up_timeout = 2s});
  StandInHang("cuMemHostRegister");
  rig.cache_bytes = 1 << 20;
  rig.Reopen();
  rig.store->Prepare(*rig.memory);
  CHECK(rig.Noticed("did not answer") && rig.RoundTrips());
}

}  // namespace ucm::testing
