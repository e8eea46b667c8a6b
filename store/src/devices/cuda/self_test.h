// Tests one copy path on scratch memory, before any of the engine's KV depends on it.
#pragma once

#include <array>
#include <stdexcept>

#include "devices/cuda/copy_stream.h"

namespace ucm::cuda {

// Thrown when this driver, GPU or build does not offer the path. That is not a fault, so it causes
// no warning.
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct TestedPath {
  CudaCopy path;
  Kernel kernel{};
  // The time to copy a fixed number of bytes in each direction, or zero if the path was not timed.
  std::array<Clock::duration, 2> time{};
  std::string caveat{};  // A warning if the test had to leave something out.
};

// Tests the path, and also times it unless `page_bytes` is 0. Throws std::runtime_error. This call
// hangs if the path hangs, so it shares nothing with its caller but the GPU.
TestedPath SelfTest(const std::shared_ptr<Gpu>& gpu, CudaCopy path, size_t page_bytes);

}  // namespace ucm::cuda
