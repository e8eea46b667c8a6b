// A fence that is a CUDA event on the engine's stream.
#pragma once

#include "devices/cuda/gpu.h"
#include "ucm/device.h"

namespace ucm::cuda {

// Records an event on `stream`. Throws std::runtime_error if the stream is capturing a graph. Any
// other failure is returned by the fence's Wait(), so that it fails one transfer and not the
// engine's step.
std::shared_ptr<Fence> RecordFence(std::shared_ptr<Gpu> gpu, Stream stream);

}  // namespace ucm::cuda
