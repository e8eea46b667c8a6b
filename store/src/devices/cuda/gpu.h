// One GPU's primary context, and owners for what lives in it.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "devices/cuda/driver.h"
#include "ucm/task.h"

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

  // Held during a copy, or any other call that can hang. Freeing or unpinning waits for the whole
  // GPU, and would hang behind it, so that is left to whichever of them ends last.
  class Busy {
   public:
    explicit Busy(Gpu& gpu);
    Busy(const Busy&) = delete;
    ~Busy();

   private:
    Gpu& gpu_;
  };

  // Host memory that the GPU can reach, and the address at which its kernels do.
  struct Pinned {
    std::span<std::byte> host;
    Pointer on_device;
  };

  // Letting go of a handle waits for no longer than `timeout`.
  Gpu(int ordinal, Clock::duration timeout);
  Gpu(const Gpu&) = delete;
  ~Gpu() { driver.cuDevicePrimaryCtxRelease(device_); }

  // Call these within a Scope.
  bool Has(Attribute attribute) const;
  std::shared_ptr<StreamTag> NewStream();
  std::shared_ptr<EventTag> NewEvent();
  std::shared_ptr<ModuleTag> LoadModule(const char* ptx);
  std::shared_ptr<const Pointer> Allocate(size_t size);
  // One range of addresses over two physical allocations, as a KV cache that has grown is. Each
  // has at least `half` bytes, and the result points that far before the place where they meet.
  std::shared_ptr<const Pointer> AllocateMapped(size_t half);
  // `owner` is held until the memory is unpinned.
  std::shared_ptr<const Pinned> Pin(std::span<std::byte> host, std::shared_ptr<void> owner);

  const Driver driver;

 private:
  template <typename T>
  std::shared_ptr<T> Own(T* handle, std::function<void()> destroy);
  void Destroy(const std::function<void()>& destroy) const;

  const Clock::duration timeout_;
  int device_ = 0;
  Context context_ = nullptr;

  std::mutex mutex_;
  size_t busy_ = 0;
  std::vector<std::function<void()>> deferred_;
};

}  // namespace ucm::cuda
