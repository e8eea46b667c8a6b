// Tries one copy path on scratch memory, before any of the engine's KV depends on it.
#pragma once

#include <array>
#include <stdexcept>

#include "devices/cuda/copy_stream.h"

namespace ucm::cuda {

// The path cannot exist with this driver, GPU or build, which is no fault.
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct TestedPath {
  CudaCopy path;
  Kernel kernel{};
  std::array<Clock::duration, 2> time{};  // by direction, for equal bytes; zero if not timed
  std::string caveat{};                   // what the test had to do without
};

// Times the path too, unless `page_bytes` is 0. Throws std::runtime_error. It hangs if the path
// does, and so shares nothing with the caller but the GPU.
TestedPath SelfTest(const std::shared_ptr<Gpu>& gpu, CudaCopy path, size_t page_bytes);

}  // namespace ucm::cuda
