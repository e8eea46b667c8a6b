// The device for a KV cache on an NVIDIA GPU. The CUDA driver library is loaded at run time.
#pragma once

#include <memory>
#include <string>

#include "ucm/device.h"

namespace ucm {

// A copy path: one way to move a batch of runs between the GPU and host memory.
enum class CudaCopy {
  kAuto,  // The best of the paths below that pass the self-test.
  // One cuMemcpyHtoDAsync or cuMemcpyDtoHAsync for each run.
  kPlain,
  kBatch,   // cuMemcpyBatchAsync, which needs CUDA 12.8 or later.
  kKernel,  // Our gather/scatter kernel, if the build found nvcc.
};

struct CudaOptions {
  int ordinal;
  // The number of batches that may run at once.
  size_t streams;
  CudaCopy copy;
  // A batch of copies that takes longer than this has stalled.
  Clock::duration timeout = std::chrono::seconds(5);
  // The size of a typical run. Unless it is zero, kAuto times the paths with runs of this size, and
  // prefers the quickest.
  size_t page_bytes = 0;
  // Host memory is pinned in pieces of this size, because some Linux kernels refuse to pin more
  // than 2 GB in one call.
  size_t pin_piece_bytes = 256 << 20;
  // The deadline for each step of start-up. A step may have to compile the kernel's PTX, or wait
  // while other ranks pin their memory.
  Clock::duration start_up_timeout = std::chrono::seconds(30);
};

// The device works in the GPU's primary context, which torch uses too, on streams of its own. It
// first sends a test pattern to the GPU and back by each path that it may use. Throws
// std::runtime_error, naming the cause, if a forced path fails. It also throws if plain copies
// fail, because the other paths are checked against them.
std::shared_ptr<Device> NewCudaDevice(const CudaOptions& options);

}  // namespace ucm
