// The entry point of the gather/scatter kernel. cmake/ptx.cmake compiles this file to PTX.
#include "copy_kernel.h"

extern "C" __global__ void ucm_copy(const ucm::cuda::CopyOp* ops, uint32_t count) {
  ucm::cuda::RunCopyOps(ops, count, {blockIdx.x, gridDim.x, threadIdx.x, blockDim.x});
}
