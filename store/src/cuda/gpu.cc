#include "cuda/gpu.h"

#include <stdexcept>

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

Gpu::Gpu(int ordinal) {
  UCM_CUDA(driver, cuInit, 0);
  UCM_CUDA(driver, cuDeviceGet, &device_, ordinal);
  UCM_CUDA(driver, cuDevicePrimaryCtxRetain, &context_, device_);
}

// Destroying fails only when the context is lost or the process is exiting, and the resource has
// then gone with it.
template <typename T>
std::shared_ptr<T> Gpu::Own(T* handle, std::function<void()> destroy) {
  return std::shared_ptr<T>(handle, [self = shared_from_this(), destroy](T*) {
    try {
      const Scope scope(*self);
      destroy();
    } catch (const std::runtime_error&) {
    }
  });
}

std::shared_ptr<StreamTag> Gpu::NewStream() {
  // A blocking stream would take turns with the engine's default stream, and break its captures.
  Stream stream;
  UCM_CUDA(driver, cuStreamCreate, &stream, kNonBlockingStream);
  return Own(stream, [this, stream] { driver.cuStreamDestroy(stream); });
}

std::shared_ptr<EventTag> Gpu::NewEvent() {
  Event event;
  UCM_CUDA(driver, cuEventCreate, &event, kSleepingUntimedEvent);
  return Own(event, [this, event] { driver.cuEventDestroy(event); });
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

std::shared_ptr<const Gpu::Pinned> Gpu::Pin(std::span<std::byte> host) {
  // Another GPU of the same store may have been first; portable memory serves both.
  const Result result = driver.cuMemHostRegister(host.data(), host.size(), kPortableMappedMemory);
  if (result != kAlreadyRegistered) driver.Check("cuMemHostRegister", result);
  const auto pinned = std::make_shared<Pinned>(Pinned{host, 0});
  const auto owner = Own(pinned.get(), [this, pinned, result] {
    if (result == 0) driver.cuMemHostUnregister(pinned->host.data());
  });
  UCM_CUDA(driver, cuMemHostGetDevicePointer, &pinned->on_device, host.data(), 0);
  return owner;
}

}  // namespace ucm::cuda
