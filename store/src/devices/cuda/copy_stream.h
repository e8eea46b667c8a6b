// One stream, and the three ways to copy a batch of runs on it.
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

// For one thread at a time, within a Gpu::Scope. Throws std::runtime_error.
class CopyStream {
 public:
  // Drivers have failed on batches of tens of thousands.
  static constexpr size_t kRunsPerCall = 1024;
  static constexpr size_t kRunsPerLaunch = 8192;

  // `kernel` may be empty if that path is never asked for.
  CopyStream(Gpu& gpu, Kernel kernel);

  // Queues every run, and then waits once. Pageable runs take plain copies, whatever the path.
  // Nothing is in flight when this returns or throws.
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
  std::shared_ptr<const Gpu::Pinned> ops_;  // the kernel's list
};

}  // namespace ucm::cuda
