// One stream, and the three ways to copy a batch of runs on it.
#pragma once

#include "cuda/gpu.h"
#include "pages.h"
#include "ucm/cuda_device.h"

namespace ucm::cuda {

// For one thread at a time, within a Gpu::Scope. Throws std::runtime_error.
class Lane {
 public:
  // `kernel` may be null if that path is never asked for.
  Lane(Gpu& gpu, Function kernel);

  // The runs' buffers lie in `pinned`. Nothing is in flight when this returns or throws.
  void Copy(CudaCopy path, Device::Direction direction, std::span<const Device::Run> runs,
            const Gpu::Pinned& pinned);

 private:
  void QueuePlain(bool to_engine, std::span<const Device::Run> runs);
  void QueueBatch(bool to_engine, std::span<const Device::Run> runs);
  void QueueKernel(bool to_engine, std::span<const Device::Run> runs, const Gpu::Pinned& pinned);

  const Driver& driver_;
  const Function kernel_;
  const std::shared_ptr<StreamTag> stream_;
  const std::shared_ptr<EventTag> done_;
  const Pages table_;  // the kernel's list of moves
  const std::shared_ptr<const Gpu::Pinned> pinned_table_;
};

}  // namespace ucm::cuda
