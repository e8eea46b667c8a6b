// KV memory on an NVIDIA GPU, through the driver library, which is loaded at run time.
#pragma once

#include <memory>
#include <string>

#include "ucm/device.h"

namespace ucm {

enum class CudaCopy {
  kAuto,    // plain for a few runs or large ones; else batch, else kernel, as available
  kPlain,   // one call for each run
  kBatch,   // the driver's batched copy, from CUDA 12.8
  kKernel,  // our gather/scatter kernel, if it was built in
};

struct CudaOptions {
  int ordinal;
  size_t streams;
  CudaCopy copy;
};

// Works in the device's primary context, which is torch's, on streams of its own. Round-trips a
// pattern by each path that it will use. Throws std::runtime_error, naming the cause.
std::shared_ptr<Device> NewCudaDevice(const CudaOptions& options);

}  // namespace ucm
