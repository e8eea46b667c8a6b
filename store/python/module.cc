// The private extension module behind ucm_adapt.store. _native.pyi has its types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "ucm/cuda_device.h"
#include "ucm/faulty_file_system.h"
#include "ucm/posix_stage.h"
#include "ucm/store.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ucm {
namespace {

using NoGil = nb::call_guard<nb::gil_scoped_release>;
using PyPartition = std::tuple<nb::bytes, uint32_t, uint32_t>;
using PyFragment = std::tuple<uintptr_t, size_t, size_t>;

// Store threads hold only what these handles point to, never a Python object, so they never
// need the GIL.
struct MemoryHandle {
  explicit MemoryHandle(std::shared_ptr<Memory> m) : memory(std::move(m)) {}
  MemoryHandle(const MemoryHandle&) = delete;
  ~MemoryHandle() { memory->Revoke(); }

  const std::shared_ptr<Memory> memory;
  nb::object owner;  // released after the memory is revoked
};

struct DeviceHandle {
  std::shared_ptr<Device> device;
};

struct FaultsHandle {
  std::shared_ptr<FaultyFileSystem> files = std::make_shared<FaultyFileSystem>();
};

// Capped at a year, which the clock can add without overflowing.
Clock::duration Seconds(double seconds) {
  if (!(seconds >= 0)) throw std::invalid_argument("a timeout cannot be negative");
  const std::chrono::duration<double> capped(std::min(seconds, 365 * 86400.0));
  return std::chrono::duration_cast<Clock::duration>(capped);
}

// Messages quote paths, which need not be UTF-8.
nb::str Text(const std::string& text) {
  return nb::steal<nb::str>(PyUnicode_DecodeFSDefaultAndSize(text.data(), text.size()));
}

template <typename Array>
Array FixedBytes(const nb::bytes& bytes, const std::string& what) {
  Array array;
  if (bytes.size() != array.size()) {
    throw std::invalid_argument(what + " has " + std::to_string(array.size()) + " bytes, not " +
                                std::to_string(bytes.size()));
  }
  std::memcpy(array.data(), bytes.c_str(), array.size());
  return array;
}

Partition ToPartition(const PyPartition& partition) {
  const auto& [ns, group, shard] = partition;
  return {FixedBytes<NamespaceId>(ns, "a namespace"), group, shard};
}

std::vector<Hash> ToHashes(const std::vector<nb::bytes>& hashes) {
  std::vector<Hash> converted;
  converted.reserve(hashes.size());
  for (const nb::bytes& hash : hashes) converted.push_back(FixedBytes<Hash>(hash, "a hash"));
  return converted;
}

void BindTask(nb::module_& m) {
  nb::class_<Task>(m, "Task")
      .def("done", &Task::Done)
      .def("released", &Task::Released)
      .def("cancel", &Task::Cancel)
      .def(
          "wait", [](Task& task, double s) { return task.Wait(Clock::now() + Seconds(s)); },
          NoGil())
      .def("outcomes",
           [](Task& task) {
             const auto outcomes = task.Outcomes();
             return nb::bytes(outcomes.data(), outcomes.size());
           })
      .def("error", [](Task& task) { return Text(task.Error()); })
      .def("elapsed",
           [](Task& task) { return std::chrono::duration<double>(task.Elapsed()).count(); });
}

void BindMemory(nb::module_& m) {
  nb::class_<DeviceHandle>(m, "Device").def("describe", [](const DeviceHandle& self) {
    return self.device->Describe();
  });
  m.def("host_device", [] { return DeviceHandle{HostDevice()}; });
  m.def(
      "cuda_device",
      [](int ordinal, size_t streams, int copy) {
        return DeviceHandle{NewCudaDevice({ordinal, streams, static_cast<CudaCopy>(copy)})};
      },
      NoGil());

  nb::class_<MemoryHandle>(m, "Memory")
      .def(
          "__init__",
          [](MemoryHandle* self, const std::vector<std::vector<PyFragment>>& parts, size_t slots,
             nb::object owner, const DeviceHandle& device) {
            std::vector<std::vector<Fragment>> converted;
            for (const auto& part : parts) {
              auto& fragments = converted.emplace_back();
              for (auto [address, size, stride] : part)
                fragments.push_back({address, size, stride});
            }
            new (self) MemoryHandle(std::make_shared<Memory>(device.device, converted, slots));
            self->owner = std::move(owner);
          },
          "parts"_a, "slots"_a, "owner"_a.none(), "device"_a);
}

void BindFaults(nb::module_& m) {
  nb::class_<FaultsHandle>(m, "Faults")
      .def(nb::init<>())
      .def(
          "inject",
          [](FaultsHandle& self, const std::string& operation, int error, int delay_ms, bool hang) {
            self.files->Inject(operation, {error, std::chrono::milliseconds(delay_ms), hang});
          },
          "operation"_a, nb::kw_only(), "error"_a = 0, "delay_ms"_a = 0, "hang"_a = false)
      .def("heal", [](FaultsHandle& self) { self.files->Heal(); })
      .def("calls", [](FaultsHandle& self, const std::string& operation) {
        return self.files->Calls(operation);
      });
}

void BindStore(nb::module_& m) {
  nb::class_<Store>(m, "Store")
      .def(
          "__init__",
          [](Store* self, const std::vector<nb::bytes>& roots, bool direct_io,
             size_t transfer_threads, size_t lookup_threads, size_t max_queued_blocks,
             size_t buffer_bytes, int64_t probe_interval_ms, int64_t probe_timeout_ms,
             FaultsHandle* faults) {
            PosixOptions options{{},
                                 direct_io,
                                 transfer_threads,
                                 lookup_threads,
                                 max_queued_blocks,
                                 buffer_bytes,
                                 std::chrono::milliseconds(probe_interval_ms),
                                 std::chrono::milliseconds(probe_timeout_ms)};
            for (const nb::bytes& root : roots)
              options.roots.emplace_back(root.c_str(), root.size());
            new (self) Store(NewPosixStage(options, faults ? faults->files : LocalFileSystem()));
          },
          nb::kw_only(), "roots"_a, "direct_io"_a, "transfer_threads"_a, "lookup_threads"_a,
          "max_queued_blocks"_a, "buffer_bytes"_a, "probe_interval_ms"_a, "probe_timeout_ms"_a,
          "faults"_a.none())
      .def(
          "prepare",
          [](Store& store, const MemoryHandle& memory) { store.Prepare(*memory.memory); }, NoGil())
      .def("lookup",
           [](Store& store, const std::vector<PyPartition>& partitions,
              const std::vector<nb::bytes>& hashes, bool prefix, double timeout) {
             Query query{{}, ToHashes(hashes), prefix};
             for (const auto& each : partitions) query.partitions.push_back(ToPartition(each));
             nb::gil_scoped_release release;
             return store.Lookup(std::move(query), Seconds(timeout));
           })
      .def("load",
           [](Store& store, const PyPartition& partition, const std::vector<nb::bytes>& hashes,
              const MemoryHandle& memory, std::vector<size_t> slots, size_t first_part,
              size_t end_part, double timeout, uintptr_t stream) {
             Transfer transfer{ToPartition(partition),
                               ToHashes(hashes),
                               memory.memory,
                               std::move(slots),
                               {first_part, end_part}};
             nb::gil_scoped_release release;
             transfer.after = memory.memory->device()->Mark(stream);
             return store.Load(std::move(transfer), Seconds(timeout));
           })
      .def("dump",
           [](Store& store, const PyPartition& partition, const std::vector<nb::bytes>& hashes,
              const MemoryHandle& memory, std::vector<size_t> slots, double timeout,
              uintptr_t stream) {
             Transfer transfer{ToPartition(partition), ToHashes(hashes), memory.memory,
                               std::move(slots)};
             nb::gil_scoped_release release;
             transfer.after = memory.memory->device()->Mark(stream);
             return store.Dump(std::move(transfer), Seconds(timeout));
           })
      .def("health",
           [](Store& store) {
             const Health health = store.CheckHealth();
             return std::pair(static_cast<int>(health.state), Text(health.detail));
           })
      .def("take_notices",
           [](Store& store) {
             nb::list notices;
             for (const std::string& notice : store.TakeNotices()) notices.append(Text(notice));
             return notices;
           })
      .def("close", [](Store& store, double drain) { store.Close(Seconds(drain)); }, NoGil());
}

}  // namespace
}  // namespace ucm

NB_MODULE(_native, m) {
  // Engines exit without collecting their objects, which is no leak of ours.
  nb::set_leak_warnings(false);
  ucm::BindTask(m);
  ucm::BindMemory(m);
  ucm::BindFaults(m);
  ucm::BindStore(m);
}
