// The body of the gather/scatter kernel. It is plain C++, so that tests can run its indexing on the
// host.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define UCM_DEVICE __device__
#else
#define UCM_DEVICE
#endif

namespace ucm::cuda {

struct CopyOp {
  uint64_t to;
  uint64_t from;
  uint64_t size;
};

// CUDA's blockIdx.x, gridDim.x, threadIdx.x and blockDim.x.
struct Position {
  uint32_t block, blocks;
  uint32_t thread, threads;
};

// The grid is small, to leave most of the GPU to the model. PCIe limits the copy well before the
// grid does.
inline constexpr uint32_t kKernelBlocks = 16;
inline constexpr uint32_t kKernelThreads = 512;
inline constexpr char kKernelName[] = "ucm_copy";

// The kernel's PTX, or null if the build found no nvcc.
extern const char* const kKernelPtx;

struct alignas(16) Vector16 {
  uint64_t halves[2];
};

// Copies as many whole units as fit in `size`. Adjacent threads take adjacent units, so that their
// accesses coalesce. Returns the bytes that the thread block copies in total.
template <typename Unit>
UCM_DEVICE uint64_t CopyUnits(uint64_t to, uint64_t from, uint64_t size, Position at) {
  const uint64_t units = size / sizeof(Unit);
  for (uint64_t i = at.thread; i < units; i += at.threads) {
    reinterpret_cast<Unit*>(to)[i] = reinterpret_cast<const Unit*>(from)[i];
  }
  return units * sizeof(Unit);
}

UCM_DEVICE inline void RunCopyOps(const CopyOp* ops, uint32_t count, Position at) {
  for (uint32_t i = at.block; i < count; i += at.blocks) {
    const CopyOp op = ops[i];
    const bool aligned = (op.to | op.from) % sizeof(Vector16) == 0;
    const uint64_t done = aligned ? CopyUnits<Vector16>(op.to, op.from, op.size, at) : 0;
    CopyUnits<unsigned char>(op.to + done, op.from + done, op.size - done, at);
  }
}

}  // namespace ucm::cuda
