#include "devices/cuda/self_test.h"

#include <algorithm>
#include <random>

#include "devices/cuda/copy_kernel.h"
#include "devices/cuda/event_fence.h"

namespace ucm::cuda {
namespace {

using Direction = Device::Direction;

// The scratch memory is small, because the engine has taken nearly all of the GPU's memory by now.
constexpr size_t kScratchBytes = 4 << 20;
constexpr size_t kPatternBytes = 64 << 10;
// Copies are repeated, because some drivers have hung only on a repeated batched copy.
constexpr int kRounds = 4;

Kernel LoadKernel(Gpu& gpu) {
  if (!kKernelPtx) throw Unavailable("there is no copy kernel: ucm-adapt was built without nvcc");
  Kernel kernel{gpu.LoadModule(kKernelPtx)};
  UCM_CUDA(gpu.driver, cuModuleGetFunction, &kernel.function, kernel.module.get(), kKernelName);
  return kernel;
}

void RequireBatches(const Gpu& gpu) {
  if (!gpu.driver.batch_v12 && !gpu.driver.batch_v13) {
    throw Unavailable("batched copies need a driver for CUDA 12.8 or later");
  }
  // Without this attribute, a batched copy would be a memory fault, which would destroy the
  // engine's context too.
  if (!gpu.Has(Attribute::kHostPointerForRegisteredMemory)) {
    throw Unavailable("batched copies cannot use host addresses on this platform, as under WSL2");
  }
}

// One copy stream, with scratch memory on the GPU and on the host.
class PathTester {
 public:
  PathTester(const std::shared_ptr<Gpu>& gpu, TestedPath& tested)
      : gpu_(gpu), tested_(tested), stream_(*gpu, tested.kernel) {
    // The test uses mapped virtual memory, as vLLM's KV cache does, because a driver can treat that
    // differently.
    try {
      if (gpu->Has(Attribute::kVirtualMemory)) scratch_ = gpu->AllocateMapped(kScratchBytes / 2);
    } catch (const std::runtime_error& error) {
      tested.caveat = std::string("the self-test could not map virtual memory: ") + error.what();
    }
    if (!scratch_) scratch_ = gpu->Allocate(kScratchBytes);
    try {
      pinned_ = gpu->Pin(host_->bytes(), host_);
    } catch (const std::runtime_error&) {
      // Plain copies also work on pageable memory. The failure is reported later, when the real
      // buffers are pinned.
      if (tested.path != CudaCopy::kPlain) throw;
    }
  }

  // Each round uses the tested path in one direction and plain copies in the other, so that an
  // error on the way in cannot be cancelled out on the way back.
  void RoundTrip() {
    const auto sent = host_->bytes().first(kPatternBytes);
    const auto received = host_->bytes().subspan(kPatternBytes, kPatternBytes);
    std::minstd_rand random(1);
    for (int round = 0; round < kRounds; ++round) {
      const CudaCopy in = round % 2 ? CudaCopy::kPlain : tested_.path;
      const CudaCopy out = round % 2 ? tested_.path : CudaCopy::kPlain;
      std::ranges::generate(sent, [&] { return static_cast<std::byte>(random()); });
      stream_.Copy(in, Direction::kToEngine, UnalignedRuns(0));
      stream_.Copy(out, Direction::kFromEngine, UnalignedRuns(kPatternBytes));
      if (!std::ranges::equal(sent, received)) {
        throw std::runtime_error("it got other bytes back than it sent");
      }
    }
  }

  void Fence() {
    const auto fence = RecordFence(gpu_, stream_.stream());
    const Status status = fence->Wait([] { return true; });
    if (!status.ok()) throw std::runtime_error(status.error);
  }

  // The pages are in descending order on the GPU, so that the driver cannot merge them into one
  // copy.
  void Time(size_t page_bytes) {
    const size_t page = std::min(page_bytes, kScratchBytes);
    const size_t pages = std::min(kScratchBytes / page, CopyStream::kRunsPerCall);
    SortedRuns runs;
    for (size_t i = 0; i < pages; ++i) Add(runs, (pages - 1 - i) * page, i * page, page);
    for (const Direction direction : {Direction::kToEngine, Direction::kFromEngine}) {
      Clock::duration& best = tested_.time[static_cast<size_t>(direction)] = Clock::duration::max();
      for (int round = 0; round < kRounds; ++round) {
        const auto began = Clock::now();
        stream_.Copy(tested_.path, direction, runs);
        best = std::min(best, Clock::now() - began);
      }
    }
  }

 private:
  // Returns runs with odd sizes and alignments. The fourth run crosses from one physical allocation
  // to the other.
  SortedRuns UnalignedRuns(size_t on_host) const {
    SortedRuns runs;
    size_t on_device = (kScratchBytes - kPatternBytes) / 2;
    for (size_t size : {16384, 4111, 1, 20000, 7, 9, 25024}) {
      Add(runs, on_device, on_host, size);
      on_device += size;
      on_host += size;
    }
    return runs;
  }

  void Add(SortedRuns& runs, size_t on_device, size_t on_host, size_t size) const {
    const Device::Run run{*scratch_ + on_device, &host_->bytes()[on_host], size};
    if (pinned_) return runs.pinned.push_back({run, pinned_->on_device + on_host});
    runs.pageable.push_back(run);
  }

  const std::shared_ptr<Gpu> gpu_;
  TestedPath& tested_;
  CopyStream stream_;
  const std::shared_ptr<AnonymousMapping> host_ = std::make_shared<AnonymousMapping>(kScratchBytes);
  std::shared_ptr<const Gpu::Pinned> pinned_;
  std::shared_ptr<const Pointer> scratch_;
};

}  // namespace

TestedPath SelfTest(const std::shared_ptr<Gpu>& gpu, CudaCopy path, size_t page_bytes) {
  const Gpu::Scope scope(*gpu);
  TestedPath tested{path};
  if (path == CudaCopy::kBatch) RequireBatches(*gpu);
  if (path == CudaCopy::kKernel) tested.kernel = LoadKernel(*gpu);
  PathTester tester(gpu, tested);
  tester.RoundTrip();
  tester.Fence();
  if (page_bytes > 0) tester.Time(page_bytes);
  return tested;
}

}  // namespace ucm::cuda
