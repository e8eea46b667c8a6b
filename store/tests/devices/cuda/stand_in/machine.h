// The state of the stand-in driver: its memory, and its queued work, which runs as late as CUDA
// would allow.
#pragma once

#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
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
  // Returns null unless one region contains the whole range.
  char* Find(uintptr_t address, size_t size) const {
    auto region = upper_bound(address);
    if (region == begin()) return nullptr;
    const size_t offset = address - (--region)->first;
    return offset + size <= region->second.size ? region->second.bytes + offset : nullptr;
  }

  bool Overlaps(uintptr_t address, size_t size) const {
    const auto next = upper_bound(address);
    return Find(address, 1) || (next != end() && next->first < address + size);
  }
};

inline uintptr_t ReserveUnreadable(size_t size) {
  return reinterpret_cast<uintptr_t>(
      mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

struct Work {
  std::function<void()> run;
  bool hangs = false;
};

struct Queue {
  std::deque<Work> work;
  size_t finished = 0;

  size_t queued() const { return finished + work.size(); }
  // Returns false if it reached work that hangs.
  bool RunUntil(size_t position) {
    for (; finished < position; ++finished) {
      if (work.front().hangs) return false;
      const auto next = std::move(work.front().run);
      work.pop_front();
      next();
    }
    return true;
  }
};

struct Marker {
  std::shared_ptr<Queue> queue;
  size_t position = 0;
  bool queried = false;
};

// A range of virtual addresses. It becomes device memory once all of it is mapped and has been
// given access.
struct Reservation {
  size_t size;
  size_t mapped = 0;
};

struct Machine {
  std::mutex mutex;
  std::condition_variable_any healed;
  int version = CUDA_VERSION;
  std::map<std::string, size_t> calls;
  std::map<std::string, int> failures, microseconds;
  std::set<std::string> broken, hanging;
  std::map<int, int> attributes;  // An attribute that is not listed is 1.
  size_t most_pinned_at_once = SIZE_MAX, most_pinned = SIZE_MAX;
  std::string corrupting, violation;
  bool capturing = false, capturing_default_stream = false;

  Regions device, adopted;
  std::map<uintptr_t, Reservation> reservations;
  std::map<CUmemGenericAllocationHandle, size_t> allocations;
  Regions pinned;  // Keyed by host address.
  // The pinned memory again, keyed by the separate address that kernels use.
  Regions mapped;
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

  char* OnDevice(uintptr_t address, size_t size) const {
    char* bytes = device.Find(address, size);
    return bytes ? bytes : adopted.Find(address, size);
  }

  void Enqueue(Queue& queue, const std::string& function, std::function<void()> run) {
    queue.work.push_back({std::move(run), hanging.contains(function)});
  }

  // Runs the work up to the marker. The caller holds the mutex, which is released while the work
  // hangs.
  void Await(Marker marker) {
    healed.wait(mutex, [&] { return marker.queue->RunUntil(marker.position); });
  }

  void Heal() {
    hanging.clear();
    for (const auto& [stream, queue] : streams) {
      for (Work& work : queue->work) work.hangs = false;
    }
    healed.notify_all();
  }

  bool MayPin(size_t size) const {
    size_t total = size;
    for (const auto& [address, region] : pinned) total += region.size;
    return size <= most_pinned_at_once && total <= most_pinned;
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
    const bool pageable = function != "cuMemcpyBatchAsync" && !pinned.Overlaps(on_host, size);
    calls["pageable copy"] += pageable;
    const auto range = reservations.upper_bound(on_device);
    calls["copy of mapped memory"] +=
        range != reservations.begin() &&
        on_device - std::prev(range)->first < std::prev(range)->second.size;
    const auto locate = [=, this] {
      char* gpu = OnDevice(on_device, size);
      char* host = pageable ? reinterpret_cast<char*>(on_host) : pinned.Find(on_host, size);
      Require(gpu, "a copy is outside device memory");
      Require(host, "a copy is not within one piece of pinned memory");
      return to_device ? std::pair(gpu, host) : std::pair(host, gpu);
    };
    locate();
    Enqueue(OwnQueue(stream), function, [=, this] {
      const auto [to, from] = locate();
      std::memcpy(to, from, size - (corrupting == function));
    });
  }
};

}  // namespace stand_in
