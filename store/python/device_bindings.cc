// Binds the devices, their fences, and the Memory that describes a KV cache on a device.
#include <pthread.h>

#include <algorithm>
#include <stdexcept>

#include "bindings.h"
#include "conversions.h"
#include "core/affinity.h"
#include "devices/portable_device.h"
#include "ucm/cuda_device.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ucm {
namespace {

using PyFragment = std::tuple<uintptr_t, size_t, size_t>;
using RunsBySize = std::vector<std::pair<size_t, std::vector<uintptr_t>>>;

struct DeviceHandle {
  std::shared_ptr<Device> device;
};

struct PortableHandle : DeviceHandle {
  CopyQueue& queue() const { return static_cast<PortableDevice&>(*device).queue; }
};

struct ManualFenceHandle : FenceHandle {
  ManualFenceHandle() : FenceHandle{std::make_shared<ManualFence>()} {}
};

Status StatusOf(std::string error) {
  return error.empty() ? Status{} : Status{Outcome::kFailed, std::move(error)};
}

RunsBySize GroupBySize(const StagedRuns& staged) {
  RunsBySize groups;
  for (const Device::Run& run : staged.runs()) {
    if (groups.empty() || groups.back().first != run.size) groups.push_back({run.size, {}});
    groups.back().second.push_back(run.engine);
  }
  return groups;
}

// Runs the device's batches on the calling Python thread, until the device is closed. `copy` moves
// runs between the staging buffer and the engine's memory, and returns an error message, or "" on
// success.
void Serve(const PortableHandle& self, uintptr_t staging, size_t capacity, nb::callable copy) {
  nb::gil_scoped_release release;
  const ScopedAffinity affinity;
  pthread_setname_np(pthread_self(), "ucm-torch");
  auto* bytes = reinterpret_cast<std::byte*>(staging);
  while (const CopyBatch* batch = self.queue().Take()) {
    const bool to_engine = batch->direction == Device::Direction::kToEngine;
    std::string error;
    try {
      for (const StagedRuns& staged : StagedRuns::Split(batch->runs, capacity)) {
        if (to_engine) staged.Pack(bytes);
        {
          const RunsBySize groups = GroupBySize(staged);
          nb::gil_scoped_acquire acquire;
          error = nb::cast<std::string>(copy(to_engine, groups));
        }
        if (!error.empty()) break;
        if (!to_engine) staged.Unpack(bytes);
      }
    } catch (const std::exception& thrown) {
      error = thrown.what();
    }
    self.queue().End(*batch, StatusOf(error));
  }
}

void BindPortableDevice(nb::module_& m) {
  nb::class_<ManualFenceHandle, FenceHandle>(m, "ManualFence")
      .def(nb::init<>())
      .def("open", [](ManualFenceHandle& self, std::string error) {
        static_cast<ManualFence&>(*self.fence).Open(StatusOf(std::move(error)));
      });
  nb::class_<PortableHandle, DeviceHandle>(m, "PortableDevice")
      .def("__init__",
           [](PortableHandle* self, std::string place, std::string path, size_t streams,
              double timeout) {
             new (self) PortableHandle{
                 {std::make_shared<PortableDevice>(place, path, streams, Seconds(timeout))}};
           })
      .def("serve", Serve)
      .def("close", [](PortableHandle& self) { self.queue().Close(); }, NoGil());
}

void BindMemory(nb::module_& m) {
  nb::class_<MemoryHandle>(m, "Memory")
      .def(
          "__init__",
          [](MemoryHandle* self, const std::vector<std::vector<PyFragment>>& parts, size_t slots,
             nb::object owner, const DeviceHandle& device, size_t element_size, size_t chunk_blocks,
             size_t block_tokens, std::string layout) {
            std::vector<std::vector<Fragment>> converted;
            for (const auto& part : parts) {
              auto& fragments = converted.emplace_back();
              for (auto [address, size, stride] : part)
                fragments.push_back({address, size, stride});
            }
            new (self) MemoryHandle(
                std::make_shared<Memory>(device.device, converted, slots, element_size,
                                         Chunking{chunk_blocks, block_tokens, std::move(layout)}));
            self->owner = std::move(owner);
          },
          "parts"_a, "slots"_a, "owner"_a.none(), "device"_a, "element_size"_a,
          "chunk_blocks"_a = 1, "block_tokens"_a = 0, "layout"_a = "");
}

}  // namespace

MemoryHandle::~MemoryHandle() {
  bool is_free;
  {
    nb::gil_scoped_release release;  // A portable device needs the GIL to finish its copies.
    is_free = memory->Revoke();
  }
  // The owner is leaked on purpose, because a stalled copy may write to its memory at any time.
  if (!is_free) owner.release();
}

void BindDevices(nb::module_& m) {
  nb::class_<FenceHandle>(m, "Fence");
  nb::class_<DeviceHandle>(m, "Device")
      .def("describe", [](const DeviceHandle& self) { return self.device->Describe(); })
      .def("take_notices", [](const DeviceHandle& self) { return self.device->TakeNotices(); })
      .def("pinning",
           [](const DeviceHandle& self) {
             const auto [pinned, pageable] = self.device->pinning();
             return std::pair(pinned, pageable);
           })
      .def(
          "mark",
          [](const DeviceHandle& self, uintptr_t stream) {
            return FenceHandle{self.device->Mark(stream)};
          },
          NoGil());
  m.def("host_device", [] { return DeviceHandle{HostDevice()}; });
  m.def(
      "cuda_device",
      [](int ordinal, size_t streams, int copy, double timeout, size_t page_bytes) {
        const auto path = static_cast<CudaCopy>(copy);
        return DeviceHandle{NewCudaDevice({ordinal, streams, path, Seconds(timeout), page_bytes})};
      },
      NoGil());
  BindPortableDevice(m);
  BindMemory(m);
}

}  // namespace ucm
