#include "devices/cuda/copy_stream.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "devices/cuda/copy_kernel.h"

namespace ucm::cuda {

CopyStream::CopyStream(Gpu& gpu, Kernel kernel)
    : gpu_(gpu),
      driver_(gpu.driver),
      kernel_(std::move(kernel)),
      stream_(gpu.NewStream()),
      done_(gpu.NewEvent()) {
  if (!kernel_.function) return;
  const auto pages = std::make_shared<AnonymousMapping>(kRunsPerLaunch * sizeof(CopyOp));
  ops_ = gpu.Pin(pages->bytes(), pages);
}

void CopyStream::Copy(CudaCopy path, Device::Direction direction, const SortedRuns& runs) {
  const bool to_engine = direction == Device::Direction::kToEngine;
  const Gpu::Busy busy(gpu_);
  try {
    QueuePinned(path, to_engine, runs.pinned);
    for (const Device::Run& run : runs.pageable) QueuePlain(to_engine, run);
    Wait();
  } catch (const std::runtime_error&) {
    // Copies that were queued before the failure must not land later. If this synchronisation fails
    // too, the context is lost, and nothing runs in it any more.
    driver_.cuStreamSynchronize(stream());
    throw;
  }
}

void CopyStream::QueuePinned(CudaCopy path, bool to_engine, std::span<const PinnedRun> runs) {
  const size_t most = path == CudaCopy::kKernel ? kRunsPerLaunch : kRunsPerCall;
  for (size_t first = 0; first < runs.size(); first += most) {
    const auto some = runs.subspan(first, std::min(most, runs.size() - first));
    if (path == CudaCopy::kBatch) {
      QueueBatch(to_engine, some);
    } else if (path == CudaCopy::kKernel) {
      if (first > 0) Wait();  // The previous launch is still reading `ops_`.
      QueueKernel(to_engine, some);
    } else {
      for (const PinnedRun& run : some) QueuePlain(to_engine, run);
    }
  }
}

void CopyStream::QueuePlain(bool to_engine, const Device::Run& run) {
  if (to_engine) {
    UCM_CUDA(driver_, cuMemcpyHtoDAsync, run.engine, run.buffer, run.size, stream());
  } else {
    UCM_CUDA(driver_, cuMemcpyDtoHAsync, run.buffer, run.engine, run.size, stream());
  }
}

void CopyStream::QueueBatch(bool to_engine, std::span<const PinnedRun> runs) {
  std::array<Pointer, kRunsPerCall> engine, host;
  std::array<size_t, kRunsPerCall> sizes;
  for (size_t i = 0; i < runs.size(); ++i) {
    engine[i] = runs[i].engine;
    host[i] = reinterpret_cast<uintptr_t>(runs[i].buffer);
    sizes[i] = runs[i].size;
  }
  Pointer* to = (to_engine ? engine : host).data();
  Pointer* from = (to_engine ? host : engine).data();
  CopyAttributes attributes;
  size_t from_the_first = 0, failed = 0;
  driver_.Check("cuMemcpyBatchAsync",
                driver_.batch_v13
                    ? driver_.batch_v13(to, from, sizes.data(), runs.size(), &attributes,
                                        &from_the_first, 1, stream())
                    : driver_.batch_v12(to, from, sizes.data(), runs.size(), &attributes,
                                        &from_the_first, 1, &failed, stream()));
}

void CopyStream::QueueKernel(bool to_engine, std::span<const PinnedRun> runs) {
  auto* ops = reinterpret_cast<CopyOp*>(ops_->host.data());
  for (const PinnedRun& run : runs) {
    *ops++ = to_engine ? CopyOp{run.engine, run.mapped, run.size}
                       : CopyOp{run.mapped, run.engine, run.size};
  }
  Pointer list = ops_->on_device;
  auto count = static_cast<uint32_t>(runs.size());
  void* arguments[] = {&list, &count};
  UCM_CUDA(driver_, cuLaunchKernel, kernel_.function, std::min(count, kKernelBlocks), 1, 1,
           kKernelThreads, 1, 1, 0, stream(), arguments, nullptr);
}

// The wait is on a blocking event, which sleeps. cuStreamSynchronize would spin on one of the
// engine's cores.
void CopyStream::Wait() {
  UCM_CUDA(driver_, cuEventRecord, done_.get(), stream());
  UCM_CUDA(driver_, cuEventSynchronize, done_.get());
}

}  // namespace ucm::cuda
