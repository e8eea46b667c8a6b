// The CUDA device, against the stand-in driver.
#include <cstring>

#include "cuda/copy_kernel.h"
#include "rig.h"
#include "stand_in/control.h"
#include "ucm/cuda_device.h"

namespace ucm::testing {
namespace {

constexpr int kOld = 12040, kFirstBatch = 12080, kNew = 13000;

// Slots on the GPU, each with a gap after every fragment.
class GpuRig : public Rig {
 public:
  static constexpr size_t kSlots = 8;

  GpuRig(int version, CudaCopy copy,
         const std::vector<size_t>& sizes = {4096, 1, 77, 320, 9000, 16}) {
    StandInReset(version);
    for (size_t size : sizes) stride_ += size + 16;
    base_ = StandInAllocate(kSlots * stride_);
    uintptr_t at = base_;
    for (size_t size : sizes) {
      fragments_.push_back({at, size, stride_});
      at += size + 16;
    }
    memory =
        std::make_shared<Memory>(NewCudaDevice({0, 2, copy}), std::vector(1, fragments_), kSlots);
    store->Prepare(*memory);
  }

  ~GpuRig() {
    store.reset();
    StandInFree(base_);
  }

  // A slot's bytes, gaps included, when it holds `block`.
  std::string Image(size_t block) const {
    std::string image(stride_, '\0');
    std::minstd_rand random(static_cast<unsigned>(block + 1));
    for (const Fragment& f : fragments_) {
      std::generate_n(&image[f.address - base_], f.size, [&] { return char(random() % 255 + 1); });
    }
    return image;
  }

  void Compute(size_t slot, size_t block) {
    StandInCompute(base_ + slot * stride_, Image(block).data(), stride_);
  }

  std::string Slot(size_t slot) const {
    return {static_cast<char*>(StandInPeek(base_ + slot * stride_)), stride_};
  }

  Transfer Moving(size_t block, size_t slot) const {
    return {partition, {HashOf(block)}, memory, {slot}, {0, 1}, memory->device()->Mark(0)};
  }

  Outcome Save(size_t block, size_t slot) {
    return Await(store->Dump(Moving(block, slot), 60s))[0];
  }
  Outcome Restore(size_t block, size_t slot) {
    return Await(store->Load(Moving(block, slot), 60s))[0];
  }

  bool RoundTrips() {
    Compute(0, 5);
    return Save(5, 0) == kOk && Restore(5, 1) == kOk && Slot(1) == Image(5) && !*StandInViolation();
  }

  std::shared_ptr<Memory> memory;

 private:
  size_t stride_ = 0;
  uintptr_t base_;
  std::vector<Fragment> fragments_;
};

std::string StartError(CudaCopy copy) {
  try {
    NewCudaDevice({0, 2, copy});
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

const char* FunctionOf(CudaCopy path) {
  if (path == CudaCopy::kPlain) return "cuMemcpyHtoDAsync";
  return path == CudaCopy::kBatch ? "cuMemcpyBatchAsync" : "cuLaunchKernel";
}

constexpr CudaCopy kPaths[] = {CudaCopy::kPlain, CudaCopy::kBatch, CudaCopy::kKernel};

}  // namespace

TEST(CudaEachForcedPathRoundTripsAndLeavesNothingBehind) {
  for (int version : {kFirstBatch, kNew}) {
    for (CudaCopy path : kPaths) {
      {
        GpuRig rig(version, path, {100, 50});
        const size_t before = StandInCalls(FunctionOf(path));
        CHECK(rig.RoundTrips() && StandInCalls(FunctionOf(path)) > before);
      }
      CHECK(Eventually([] { return StandInLiveResources() == 0; }) && !*StandInViolation());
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
  CHECK(calls_for_a_round_trip(kOld, CudaCopy::kKernel, many) == 6);
}

TEST(CudaAPathThatIsNotThereIsAnErrorOnlyWhenForced) {
  StandInReset(kOld);
  CHECK(StartError(CudaCopy::kBatch).find("12.8") != std::string::npos);
  StandInFail("cuModuleLoadData", 0);
  CHECK(StartError(CudaCopy::kKernel).starts_with("there is no copy kernel"));
  StandInFail("cuModuleLoadData", 0);
  CHECK(NewCudaDevice({0, 1, CudaCopy::kAuto})
            ->Describe()
            .starts_with("cuda:0, plain copies (there"));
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

TEST(CudaTheSelfTestCatchesEachBadPath) {
  for (CudaCopy path : kPaths) {
    StandInReset(kNew);
    StandInCorrupt(FunctionOf(path));
    CHECK(StartError(path).starts_with("the self-test"));
  }
}

TEST(CudaAnyFailureAtStartUpIsNamedAndLeaksNothing) {
  for (const std::string function :
       {"cuDriverGetVersion", "cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain",
        "cuCtxPushCurrent", "cuThreadExchangeStreamCaptureMode", "cuModuleLoadData",
        "cuModuleGetFunction", "cuStreamCreate", "cuEventCreate", "cuMemHostRegister",
        "cuMemHostGetDevicePointer", "cuMemAlloc", "cuLaunchKernel", "cuMemcpyHtoDAsync",
        "cuMemcpyDtoHAsync", "cuEventRecord", "cuEventSynchronize"}) {
    StandInReset(kNew);
    StandInFail(function.c_str(), 0);
    CHECK(StartError(CudaCopy::kKernel).ends_with(function + " failed with CUDA_ERROR_UNKNOWN"));
    CHECK(Eventually([] { return StandInLiveResources() == 0; }) && !*StandInViolation());
  }
}

TEST(CudaAFailedCopyFailsItsBlockAndLeavesNothingInFlight) {
  const std::tuple<CudaCopy, const char*, int> faults[] = {
      {CudaCopy::kPlain, "cuMemcpyHtoDAsync", 3},  {CudaCopy::kBatch, "cuMemcpyBatchAsync", 0},
      {CudaCopy::kKernel, "cuLaunchKernel", 0},    {CudaCopy::kBatch, "cuEventRecord", 1},
      {CudaCopy::kBatch, "cuEventSynchronize", 0}, {CudaCopy::kBatch, "cuEventSynchronize", 1}};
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

TEST(CudaASaveThatFailsToCopyStoresNothing) {
  GpuRig rig(kNew, CudaCopy::kPlain);
  StandInFail("cuMemcpyDtoHAsync", 2);
  CHECK(rig.Save(1, 0) == kFailed && rig.Files().empty());
}

TEST(CudaManyBlocksShareAFewStreamsAndPinNothingMore) {
  GpuRig rig(kNew, CudaCopy::kKernel);
  const size_t pins = StandInCalls("cuMemHostRegister");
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
  CHECK(StandInCalls("cuMemHostRegister") == pins && StandInCalls("cuStreamCreate") == 2);
  CHECK(!*StandInViolation());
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
