#include "copy_kernel.h"

extern "C" __global__ void ucm_copy(const ucm::cuda::Move* moves, uint32_t count) {
  ucm::cuda::CopyMoves(moves, count, {blockIdx.x, gridDim.x, threadIdx.x, blockDim.x});
}
