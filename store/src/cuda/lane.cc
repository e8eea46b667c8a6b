#include "cuda/lane.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "cuda/copy_kernel.h"

namespace ucm::cuda {

Lane::Lane(Gpu& gpu, Function kernel)
    : driver_(gpu.driver),
      kernel_(kernel),
      stream_(gpu.NewStream()),
      done_(gpu.NewEvent()),
      table_(Device::kMaxBatch * sizeof(Move)),
      pinned_table_(gpu.Pin(table_.bytes())) {}

void Lane::Copy(CudaCopy path, Device::Direction direction, std::span<const Device::Run> runs,
                const Gpu::Pinned& pinned) {
  const bool to_engine = direction == Device::Direction::kToEngine;
  try {
    if (path == CudaCopy::kBatch) {
      QueueBatch(to_engine, runs);
    } else if (path == CudaCopy::kKernel) {
      QueueKernel(to_engine, runs, pinned);
    } else {
      QueuePlain(to_engine, runs);
    }
    // Waiting on an event sleeps, where waiting on a stream would spin on one of the engine's
    // cores.
    UCM_CUDA(driver_, cuEventRecord, done_.get(), stream_.get());
    UCM_CUDA(driver_, cuEventSynchronize, done_.get());
  } catch (const std::runtime_error&) {
    // What was queued before the failure must not land later. If this fails too, the context is
    // lost, and nothing in it runs.
    driver_.cuStreamSynchronize(stream_.get());
    throw;
  }
}

void Lane::QueuePlain(bool to_engine, std::span<const Device::Run> runs) {
  for (const auto& [engine, buffer, size] : runs) {
    if (to_engine) {
      UCM_CUDA(driver_, cuMemcpyHtoDAsync, engine, buffer, size, stream_.get());
    } else {
      UCM_CUDA(driver_, cuMemcpyDtoHAsync, buffer, engine, size, stream_.get());
    }
  }
}

void Lane::QueueBatch(bool to_engine, std::span<const Device::Run> runs) {
  std::array<Pointer, Device::kMaxBatch> engine, host;
  std::array<size_t, Device::kMaxBatch> sizes;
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
                                        &from_the_first, 1, stream_.get())
                    : driver_.batch_v12(to, from, sizes.data(), runs.size(), &attributes,
                                        &from_the_first, 1, &failed, stream_.get()));
}

void Lane::QueueKernel(bool to_engine, std::span<const Device::Run> runs,
                       const Gpu::Pinned& pinned) {
  auto* moves = reinterpret_cast<Move*>(table_.bytes().data());
  for (const auto& [engine, buffer, size] : runs) {
    const uint64_t host = pinned.on_device + (buffer - pinned.host.data());
    *moves++ = to_engine ? Move{engine, host, size} : Move{host, engine, size};
  }
  Pointer table = pinned_table_->on_device;
  auto count = static_cast<uint32_t>(runs.size());
  void* arguments[] = {&table, &count};
  UCM_CUDA(driver_, cuLaunchKernel, kernel_, std::min(count, kKernelBlocks), 1, 1, kKernelThreads,
           1, 1, 0, stream_.get(), arguments, nullptr);
}

}  // namespace ucm::cuda
