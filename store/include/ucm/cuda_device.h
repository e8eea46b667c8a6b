// KV memory on an NVIDIA GPU, through the driver library, which is loaded at run time.
#pragma once

#include <memory>
#include <string>

#include "ucm/device.h"

namespace ucm {

enum class CudaCopy {
  kAuto,    // the best of those below that pass the self-test
  kPlain,   // one call for each run
  kBatch,   // the driver's batched copy, from CUDA 12.8
  kKernel,  // our gather/scatter kernel, if it was built in
};

struct CudaOptions {
  int ordinal;
  size_t streams;
  CudaCopy copy;
  // For a batch of copies.
  Clock::duration timeout = std::chrono::seconds(5);
  // The size of a typical run. If it is given, kAuto times the paths and prefers the quicker.
  size_t page_bytes = 0;
  // Some kernels refuse to pin more than 2 GB in one call.
  size_t pin_piece_bytes = 256 << 20;
  // For one step, which may have to compile the kernel, or wait for other ranks' pinning.
  Clock::duration start_up_timeout = std::chrono::seconds(30);
};

// Works in the device's primary context, which is torch's, on streams of its own. Round-trips a
// pattern by each path that it may use. Throws std::runtime_error, naming the cause, if a forced
// path fails, or if plain copies do: the others are checked against them.
std::shared_ptr<Device> NewCudaDevice(const CudaOptions& options);

}  // namespace ucm
