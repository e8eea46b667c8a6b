// One GPU's primary context, with RAII handles for the resources in it.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "devices/cuda/driver.h"
#include "ucm/task.h"

namespace ucm::cuda {

// Thread-safe. Methods throw std::runtime_error when a driver call fails. Every handle keeps the
// context alive.
class Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  // Makes the context current, and sets the relaxed capture mode, in which this thread may call the
  // driver while another thread captures a graph. The destructor restores both, because the thread
  // may be the engine's.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    const Driver& driver_;
    int capture_mode_ = kRelaxedCapture;
  };

  // Hold this guard during a copy, or any other call that can hang. Freeing or unpinning memory
  // synchronises the whole GPU, and would hang behind such a call. So resources that are released
  // meanwhile are destroyed by the last guard to end.
  class Busy {
   public:
    explicit Busy(Gpu& gpu);
    Busy(const Busy&) = delete;
    ~Busy();

   private:
    Gpu& gpu_;
  };

  // Pinned host memory, and the address at which kernels reach it.
  struct Pinned {
    std::span<std::byte> host;
    Pointer on_device;
  };

  // Releasing a handle waits for the driver for at most `timeout`.
  Gpu(int ordinal, Clock::duration timeout);
  Gpu(const Gpu&) = delete;
  ~Gpu() { driver.cuDevicePrimaryCtxRelease(device_); }

  // Call the methods below within a Scope.
  bool Has(Attribute attribute) const;
  std::shared_ptr<StreamTag> NewStream();
  std::shared_ptr<EventTag> NewEvent();
  std::shared_ptr<ModuleTag> LoadModule(const char* ptx);
  std::shared_ptr<const Pointer> Allocate(size_t size);
  // Maps one range of addresses over two physical allocations, like a KV cache that has grown. Each
  // allocation has at least `half` bytes, and the result points `half` bytes before their boundary.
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

  // Guarded by mutex_:
  size_t busy_ = 0;
  std::vector<std::function<void()>> deferred_;
};

}  // namespace ucm::cuda
