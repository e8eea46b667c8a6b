#include "devices/cuda/gpu.h"

#include <stdexcept>
#include <utility>

#include "devices/deadline.h"

namespace ucm::cuda {

Gpu::Scope::Scope(const Gpu& gpu) : driver_(gpu.driver) {
  UCM_CUDA(driver_, cuThreadExchangeStreamCaptureMode, &capture_mode_);
  if (const Result result = driver_.cuCtxPushCurrent(gpu.context_); result != 0) {
    driver_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
    driver_.Check("cuCtxPushCurrent", result);
  }
}

Gpu::Scope::~Scope() {
  Context ours;
  driver_.cuCtxPopCurrent(&ours);
  driver_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

Gpu::Gpu(int ordinal, Clock::duration timeout) : timeout_(timeout) {
  UCM_CUDA(driver, cuInit, 0);
  UCM_CUDA(driver, cuDeviceGet, &device_, ordinal);
  UCM_CUDA(driver, cuDevicePrimaryCtxRetain, &context_, device_);
}

Gpu::Busy::Busy(Gpu& gpu) : gpu_(gpu) {
  std::lock_guard lock(gpu_.mutex_);
  ++gpu_.busy_;
}

Gpu::Busy::~Busy() {
  std::unique_lock lock(gpu_.mutex_);
  if (--gpu_.busy_ > 0) return;
  const auto deferred = std::exchange(gpu_.deferred_, {});
  lock.unlock();
  for (const auto& destroy : deferred) gpu_.Destroy(destroy);
}

// Errors are ignored. Destroying a resource fails only if the context is lost or the process is
// exiting, and then the resource is gone anyway.
void Gpu::Destroy(const std::function<void()>& destroy) const {
  try {
    const Scope scope(*this);
    destroy();
  } catch (const std::runtime_error&) {
  }
}

template <typename T>
std::shared_ptr<T> Gpu::Own(T* handle, std::function<void()> destroy) {
  return std::shared_ptr<T>(handle, [self = shared_from_this(), destroy](T*) {
    std::unique_lock lock(self->mutex_);
    if (self->busy_ > 0) return self->deferred_.push_back(destroy);
    lock.unlock();
    try {
      WithDeadline(self->timeout_, [self, destroy] {
        const Busy busy(*self);
        self->Destroy(destroy);
      });
    } catch (const std::runtime_error&) {
      // The destruction continues on its detached thread, and nobody needs its result.
    }
  });
}

bool Gpu::Has(Attribute attribute) const {
  int value = 0;
  UCM_CUDA(driver, cuDeviceGetAttribute, &value, attribute, device_);
  return value != 0;
}

std::shared_ptr<StreamTag> Gpu::NewStream() {
  // A blocking stream would serialise with the engine's default stream, and would break its graph
  // captures.
  Stream stream;
  UCM_CUDA(driver, cuStreamCreate, &stream, kNonBlockingStream);
  return Own(stream, [this, stream] { driver.cuStreamDestroy(stream); });
}

std::shared_ptr<EventTag> Gpu::NewEvent() {
  Event event;
  UCM_CUDA(driver, cuEventCreate, &event, kSleepingUntimedEvent);
  // Events do not go through Own(), which starts a thread: every transfer has one, and destroying
  // an event never blocks.
  return {event, [self = shared_from_this()](Event ended) {
            self->Destroy([&] { self->driver.cuEventDestroy(ended); });
          }};
}

std::shared_ptr<ModuleTag> Gpu::LoadModule(const char* ptx) {
  Module module;
  UCM_CUDA(driver, cuModuleLoadData, &module, ptx);
  return Own(module, [this, module] { driver.cuModuleUnload(module); });
}

std::shared_ptr<const Pointer> Gpu::Allocate(size_t size) {
  const auto memory = std::make_shared<Pointer>();
  UCM_CUDA(driver, cuMemAlloc, memory.get(), size);
  return Own(memory.get(), [this, memory] { driver.cuMemFree(*memory); });
}

std::shared_ptr<const Pointer> Gpu::AllocateMapped(size_t half) {
  const AllocationProperties properties{.location = {.device = device_}};
  size_t granule = 0;
  UCM_CUDA(driver, cuMemGetAllocationGranularity, &granule, &properties, 0);
  const size_t size = (half + granule - 1) / granule * granule;

  struct Range {
    Pointer start = 0, result = 0;
    size_t mapped = 0;
  };
  const auto range = std::make_shared<Range>();
  UCM_CUDA(driver, cuMemAddressReserve, &range->start, 2 * size, 0, 0, 0);
  range->result = range->start + size - half;
  const auto memory = Own(&range->result, [this, range, size] {
    for (size_t at = 0; at < range->mapped; at += size) {
      UCM_CUDA(driver, cuMemUnmap, range->start + at, size);
    }
    driver.cuMemAddressFree(range->start, 2 * size);
  });
  for (; range->mapped < 2 * size; range->mapped += size) {
    Allocation allocation;
    UCM_CUDA(driver, cuMemCreate, &allocation, size, &properties, 0);
    const Result result = driver.cuMemMap(range->start + range->mapped, size, 0, allocation, 0);
    driver.cuMemRelease(allocation);  // The mapping keeps the allocation alive.
    driver.Check("cuMemMap", result);
  }
  const Access access{properties.location};
  UCM_CUDA(driver, cuMemSetAccess, range->start, 2 * size, &access, 1);
  return memory;
}

std::shared_ptr<const Gpu::Pinned> Gpu::Pin(std::span<std::byte> host,
                                            std::shared_ptr<void> owner) {
  // Another GPU of the same store may have registered the memory already. The registration is
  // portable, so it serves both.
  const Result result = driver.cuMemHostRegister(host.data(), host.size(), kPortableMappedMemory);
  if (result != kAlreadyRegistered) driver.Check("cuMemHostRegister", result);
  const auto pinned = std::make_shared<Pinned>(Pinned{host, 0});
  const auto pin = Own(pinned.get(), [this, pinned, result, owner] {
    if (result == 0) driver.cuMemHostUnregister(pinned->host.data());
  });
  UCM_CUDA(driver, cuMemHostGetDevicePointer, &pinned->on_device, host.data(), 0);
  return pin;
}

}  // namespace ucm::cuda
