// A fence that is a CUDA event on the engine's stream.
#pragma once

#include "devices/cuda/gpu.h"
#include "ucm/device.h"

namespace ucm::cuda {

// Throws std::runtime_error if the stream is capturing a graph. Any other failure is the fence's
// answer, so that it costs a transfer and not the engine's step.
std::shared_ptr<Fence> RecordFence(std::shared_ptr<Gpu> gpu, Stream stream);

}  // namespace ucm::cuda
