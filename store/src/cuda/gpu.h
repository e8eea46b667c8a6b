// One GPU's primary context, and owners for what lives in it.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "cuda/driver.h"

namespace ucm::cuda {

// Thread-safe. Everything throws std::runtime_error, and every handle keeps the context alive.
class Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  // Makes the context current, and lets this thread call the driver while another is capturing a
  // graph. Restores both, since the thread may be the engine's.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    const Driver& driver_;
    int capture_mode_ = kRelaxedCapture;
  };

  // Host memory that the GPU can reach, and the address at which its kernels do.
  struct Pinned {
    std::span<std::byte> host;
    Pointer on_device;
  };

  explicit Gpu(int ordinal);
  Gpu(const Gpu&) = delete;
  ~Gpu() { driver.cuDevicePrimaryCtxRelease(device_); }

  // Call these within a Scope.
  std::shared_ptr<StreamTag> NewStream();
  std::shared_ptr<EventTag> NewEvent();
  std::shared_ptr<ModuleTag> LoadModule(const char* ptx);
  std::shared_ptr<const Pointer> Allocate(size_t size);
  std::shared_ptr<const Pinned> Pin(std::span<std::byte> host);

  const Driver driver;

 private:
  template <typename T>
  std::shared_ptr<T> Own(T* handle, std::function<void()> destroy);

  int device_ = 0;
  Context context_ = nullptr;
};

}  // namespace ucm::cuda
