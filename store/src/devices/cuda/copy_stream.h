// One CUDA stream, which can copy a batch of runs by any of the three copy paths.
#pragma once

#include "core/anonymous_mapping.h"
#include "devices/cuda/pin_table.h"
#include "ucm/cuda_device.h"

namespace ucm::cuda {

inline const char* NameOf(CudaCopy path) {
  return path == CudaCopy::kBatch ? "batch" : path == CudaCopy::kKernel ? "kernel" : "plain";
}

struct Kernel {
  std::shared_ptr<ModuleTag> module;
  Function function = nullptr;
};

// Not thread-safe. Use it within a Gpu::Scope. The constructor and Copy() throw std::runtime_error.
class CopyStream {
 public:
  // Drivers have failed on batched copies of tens of thousands of runs.
  static constexpr size_t kRunsPerCall = 1024;
  static constexpr size_t kRunsPerLaunch = 8192;

  // `kernel` may be empty if the kernel path is never used.
  CopyStream(Gpu& gpu, Kernel kernel);

  // Queues every run, and then waits for them. Pageable runs always use plain copies, whatever
  // `path` is. Nothing is in flight when this returns or throws.
  void Copy(CudaCopy path, Device::Direction direction, const SortedRuns& runs);

  Stream stream() const { return stream_.get(); }

 private:
  void QueuePinned(CudaCopy path, bool to_engine, std::span<const PinnedRun> runs);
  void QueuePlain(bool to_engine, const Device::Run& run);
  void QueueBatch(bool to_engine, std::span<const PinnedRun> runs);
  void QueueKernel(bool to_engine, std::span<const PinnedRun> runs);
  void Wait();

  Gpu& gpu_;
  const Driver& driver_;
  const Kernel kernel_;
  const std::shared_ptr<StreamTag> stream_;
  const std::shared_ptr<EventTag> done_;
  std::shared_ptr<const Gpu::Pinned> ops_;  // The list of copies that the kernel reads.
};

}  // namespace ucm::cuda
