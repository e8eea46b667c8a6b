// The state of the stand-in driver: memory, and work that runs as late as CUDA would allow.
#pragma once

#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace stand_in {

// Thrown by a call that the real driver would reject, or that would disturb an engine.
struct Violation {
  std::string rule;
};

inline void Require(bool holds, const char* rule) {
  if (!holds) throw Violation{rule};
}

// A range of addresses, and where its bytes really are.
struct Region {
  size_t size;
  char* bytes;
};

class Regions : public std::map<uintptr_t, Region> {
 public:
  // Null unless one region has the whole range.
  char* Find(uintptr_t address, size_t size) const {
    auto region = upper_bound(address);
    if (region == begin()) return nullptr;
    const size_t offset = address - (--region)->first;
    return offset + size <= region->second.size ? region->second.bytes + offset : nullptr;
  }
};

inline uintptr_t ReserveUnreadable(size_t size) {
  return reinterpret_cast<uintptr_t>(
      mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

struct Queue {
  std::deque<std::function<void()>> work;
  size_t finished = 0;

  size_t queued() const { return finished + work.size(); }
  void RunUntil(size_t position) {
    for (; finished < position; ++finished) {
      const auto next = std::move(work.front());
      work.pop_front();
      next();
    }
  }
};

struct Marker {
  std::shared_ptr<Queue> queue;
  size_t position = 0;
};

struct Machine {
  std::mutex mutex;
  int version = CUDA_VERSION;
  std::map<std::string, size_t> calls;
  std::map<std::string, int> failures;
  std::string corrupting, violation;
  bool capturing = false, capturing_default_stream = false;

  Regions device;
  Regions pinned;  // by host address
  Regions mapped;  // the same memory, by an address of its own for kernels
  std::map<CUstream, std::shared_ptr<Queue>> streams{{nullptr, std::make_shared<Queue>()}};
  std::map<CUevent, Marker> events;
  std::set<CUmodule> modules;
  size_t context_references = 0;
  uintptr_t handles = 0x1000;

  template <typename Handle>
  Handle NewHandle() {
    return reinterpret_cast<Handle>(handles += 16);
  }

  Queue& OwnQueue(CUstream stream) {
    Require(stream && streams.contains(stream), "a copy needs a stream of the store's own");
    return *streams.at(stream);
  }

  uintptr_t Allocate(size_t size) {
    const uintptr_t address = ReserveUnreadable(size);
    device[address] = {size, new char[size]()};
    return address;
  }

  void Free(uintptr_t address) {
    Require(device.contains(address), "freed memory that was not allocated");
    munmap(reinterpret_cast<void*>(address), device[address].size);
    delete[] device[address].bytes;
    device.erase(address);
  }

  // Addresses are checked now, and again when the copy runs.
  void QueueCopy(const std::string& function, CUstream stream, uintptr_t on_device,
                 uintptr_t on_host, size_t size, bool to_device) {
    const auto locate = [=, this] {
      char *gpu = device.Find(on_device, size), *host = pinned.Find(on_host, size);
      Require(gpu, "a copy is outside device memory");
      Require(host, "a copy is outside pinned memory");
      return to_device ? std::pair(gpu, host) : std::pair(host, gpu);
    };
    locate();
    OwnQueue(stream).work.push_back([=, this] {
      const auto [to, from] = locate();
      std::memcpy(to, from, size - (corrupting == function));
    });
  }
};

}  // namespace stand_in
