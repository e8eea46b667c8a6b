// A strict stand-in for libcuda.so.1. Nothing asynchronous runs until a synchronisation needs it,
// device memory faults on the host, and contexts, bounds, pinning and graph capture are checked.
// Each function is handed out under the type that the real cudaTypedefs.h gives its version.
#include "devices/cuda/driver.h"

#include <cudaTypedefs.h>

#include <utility>

#include "control.h"
#include "devices/cuda/copy_kernel.h"
#include "machine.h"

namespace stand_in {
namespace {

namespace ours = ucm::cuda;
static_assert(sizeof(ours::CopyAttributes) == sizeof(CUmemcpyAttributes));
static_assert(offsetof(ours::CopyAttributes, flags) == offsetof(CUmemcpyAttributes, flags));
static_assert(std::is_same_v<ours::Pointer, CUdeviceptr>);
static_assert(std::is_same_v<ours::Allocation, CUmemGenericAllocationHandle>);
static_assert(sizeof(ours::AllocationProperties) == sizeof(CUmemAllocationProp));
static_assert(sizeof(ours::Access) == sizeof(CUmemAccessDesc));
static_assert(ours::kNotReady == CUDA_ERROR_NOT_READY);
constexpr int kHostPointers = CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
static_assert(int(ours::Attribute::kHostPointerForRegisteredMemory) == kHostPointers);
static_assert(int(ours::Attribute::kVirtualMemory) ==
              CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);

constexpr size_t kGranule = 2 << 20;

Machine& m = *new Machine;  // Never destroyed, so that it outlives any thread.
const auto kContext = reinterpret_cast<CUcontext>(0xC0);
const auto kKernel = reinterpret_cast<CUfunction>(0xF0);
thread_local int contexts_pushed = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

enum Needs { kNothing, kContextCurrent };

CUresult Call(const std::string& function, Needs needs, const std::function<void()>& body) {
  std::lock_guard lock(m.mutex);
  ++m.calls[function];
  if (!function.starts_with("cuMemcpy") && function != "cuLaunchKernel") {
    m.healed.wait(m.mutex, [&] { return !m.hanging.contains(function); });
  }
  if (m.microseconds.contains(function)) usleep(m.microseconds[function]);
  if (m.broken.contains(function)) return CUDA_ERROR_UNKNOWN;
  if (m.failures.contains(function) && m.failures[function]-- == 0) return CUDA_ERROR_UNKNOWN;
  try {
    Require(needs == kNothing || contexts_pushed > 0, "no context is current");
    Require(needs == kNothing || !m.capturing || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED,
            "a call outside the relaxed mode invalidates the engine's capture");
    body();
    return CUDA_SUCCESS;
  } catch (const Violation& violation) {
    if (m.violation.empty()) m.violation = function + ": " + violation.rule;
    return CUDA_ERROR_INVALID_VALUE;
  }
}

// Requires an idle engine, for the calls that synchronise the whole device in the real driver.
void RequireQuietEngine() {
  Require(m.streams[nullptr]->work.empty() && !m.capturing, "it would stall the busy engine");
}

void QueueBatch(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                CUmemcpyAttributes* attributes, size_t* starts, size_t kinds, CUstream stream) {
  Require(count > 0 && kinds == 1 && starts[0] == 0, "the attributes do not cover the batch");
  Require(attributes->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, "not in stream order");
  Require(count <= 4096, "drivers have failed on larger batches");
  Require(!m.attributes.contains(kHostPointers) || m.attributes[kHostPointers],
          "a host address would fault");
  // The copies of a batch have no guaranteed order, so they run backwards here.
  for (size_t i = count; i-- > 0;) {
    const bool in = m.OnDevice(to[i], 1);
    m.QueueCopy("cuMemcpyBatchAsync", stream, in ? to[i] : from[i], in ? from[i] : to[i], sizes[i],
                in);
  }
}

void RunKernel(uintptr_t table, uint32_t count, uint32_t blocks, uint32_t threads) {
  const auto real = [](uint64_t address, uint64_t size) {
    char* bytes = m.OnDevice(address, size);
    bytes = bytes ? bytes : m.mapped.Find(address, size);
    Require(bytes, "the kernel reached memory that is not mapped for it");
    return reinterpret_cast<uint64_t>(bytes);
  };
  const auto* listed = reinterpret_cast<ours::CopyOp*>(real(table, count * sizeof(ours::CopyOp)));
  std::vector<ours::CopyOp> ops(listed, listed + count);
  for (auto& [to, from, size] : ops) {
    to = real(to, size), from = real(from, size);
    size -= m.corrupting == "cuLaunchKernel";
  }
  for (uint32_t i = 0; i < blocks * threads; ++i) {
    ours::RunCopyOps(ops.data(), count, {i / threads, blocks, i % threads, threads});
  }
}

// The driver's functions, by name and then by the version that introduced the signature.
using Table = std::map<std::string, std::map<int, void*>>;

#define DEFINE(name, version, needs, parameters, ...)                                   \
  table[#name][version] = reinterpret_cast<void*>(static_cast<PFN_##name##_v##version>( \
      [] parameters { return Call(#name, needs, [&] { __VA_ARGS__; }); }))

void DefineContexts(Table& table) {
  DEFINE(cuGetErrorName, 6000, kNothing, (CUresult error, const char** name),
         *name = error == CUDA_ERROR_UNKNOWN         ? "CUDA_ERROR_UNKNOWN"
                 : error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
                                                     : "CUDA_ERROR_INVALID_VALUE");
  DEFINE(cuInit, 2000, kNothing, (unsigned flags), Require(flags == 0, "unknown flags"));
  DEFINE(cuDriverGetVersion, 2020, kNothing, (int* version), *version = m.version);
  DEFINE(cuDeviceGet, 2000, kNothing, (CUdevice * device, int ordinal),
         Require(ordinal == 0, "no such GPU"), *device = 7);
  DEFINE(cuDeviceGetAttribute, 2000, kNothing,
         (int* value, CUdevice_attribute attribute, CUdevice device),
         Require(device == 7, "not a device"),
         *value = m.attributes.contains(attribute) ? m.attributes[attribute] : 1);
  DEFINE(cuDevicePrimaryCtxRetain, 7000, kNothing, (CUcontext * context, CUdevice device),
         Require(device == 7, "not a device"), *context = kContext, ++m.context_references);
  DEFINE(cuDevicePrimaryCtxRelease, 11000, kNothing, (CUdevice), --m.context_references);
  DEFINE(cuCtxPushCurrent, 4000, kNothing, (CUcontext context),
         Require(context == kContext && m.context_references, "not a live context"),
         ++contexts_pushed);
  DEFINE(cuCtxPopCurrent, 4000, kContextCurrent, (CUcontext*), --contexts_pushed);
  DEFINE(cuThreadExchangeStreamCaptureMode, 10010, kNothing, (CUstreamCaptureMode * mode),
         std::swap(*mode, capture_mode));
}

void DefineStreams(Table& table) {
  DEFINE(cuStreamCreate, 2000, kContextCurrent, (CUstream * stream, unsigned flags),
         Require(flags == CU_STREAM_NON_BLOCKING, "it would take turns with the default stream"),
         m.streams[*stream = m.NewHandle<CUstream>()] = std::make_shared<Queue>());
  DEFINE(cuStreamDestroy, 4000, kContextCurrent, (CUstream stream),
         Require(m.OwnQueue(stream).work.empty(), "work is in flight"), m.streams.erase(stream));
  DEFINE(cuStreamSynchronize, 2000, kContextCurrent, (CUstream stream), m.OwnQueue(stream),
         m.Await({m.streams[stream], m.streams[stream]->queued()}));
  DEFINE(cuStreamIsCapturing, 10000, kContextCurrent, (CUstream stream, CUstreamCaptureStatus * is),
         *is = !stream && m.capturing_default_stream ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                     : CU_STREAM_CAPTURE_STATUS_NONE);
  DEFINE(cuEventCreate, 2000, kContextCurrent, (CUevent * event, unsigned flags),
         Require(flags == (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING), "a wait would spin"),
         m.events[*event = m.NewHandle<CUevent>()] = {});
  DEFINE(cuEventDestroy, 4000, kContextCurrent, (CUevent event),
         Require(m.events.erase(event), "not an event"));
  DEFINE(cuEventRecord, 2000, kContextCurrent, (CUevent event, CUstream stream),
         Require(m.events.contains(event) && m.streams.contains(stream), "not a handle"),
         Require(stream || !m.capturing_default_stream, "it would join the engine's graph"),
         m.events[event] = {m.streams[stream], m.streams[stream]->queued()});
  DEFINE(cuEventSynchronize, 2000, kContextCurrent, (CUevent event),
         Require(m.events.contains(event) && m.events[event].queue, "not a recorded event"),
         m.Await(m.events[event]));
  // The first query of unfinished work returns "not ready", and the second runs the work.
  table["cuEventQuery"][2000] =
      reinterpret_cast<void*>(static_cast<PFN_cuEventQuery_v2000>([](CUevent event) {
        bool ready = false;
        const CUresult result = Call("cuEventQuery", kContextCurrent, [&] {
          Require(m.events.contains(event) && m.events[event].queue, "not a recorded event");
          auto& [queue, position, queried] = m.events[event];
          ready = std::exchange(queried, true) ? queue->RunUntil(position)
                                               : queue->finished >= position;
        });
        return result != CUDA_SUCCESS || ready ? result : CUDA_ERROR_NOT_READY;
      }));
}

void RequireDeviceMemory(const CUmemAllocationProp& properties) {
  Require(properties.type == CU_MEM_ALLOCATION_TYPE_PINNED && !properties.requestedHandleTypes &&
              properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
              properties.location.id == 7,
          "not the properties of this GPU's memory");
}

// Returns the reservation that contains the whole range.
std::pair<const uintptr_t, Reservation>& ReservationOf(uintptr_t address, size_t size) {
  auto range = m.reservations.upper_bound(address);
  Require(range != m.reservations.begin(), "the range is not reserved");
  --range;
  Require(address + size <= range->first + range->second.size, "the range is not reserved");
  return *range;
}

void DefineVirtualMemory(Table& table) {
  using Flags = unsigned long long;
  DEFINE(cuMemGetAllocationGranularity, 10020, kNothing,
         (size_t* granule, const CUmemAllocationProp* properties, CUmemAllocationGranularity_flags),
         RequireDeviceMemory(*properties), *granule = kGranule);
  DEFINE(cuMemAddressReserve, 10020, kNothing,
         (CUdeviceptr * start, size_t size, size_t, CUdeviceptr, Flags),
         Require(size % kGranule == 0, "not whole granules"),
         m.reservations[*start = ReserveUnreadable(size)] = {size});
  DEFINE(cuMemAddressFree, 10020, kNothing, (CUdeviceptr start, size_t size),
         Require(ReservationOf(start, size).second.mapped == 0, "it is still mapped"),
         m.reservations.erase(start), munmap(reinterpret_cast<void*>(start), size));
  DEFINE(cuMemCreate, 10020, kNothing,
         (CUmemGenericAllocationHandle * handle, size_t size, const CUmemAllocationProp* properties,
          Flags),
         RequireDeviceMemory(*properties), Require(size % kGranule == 0, "not whole granules"),
         m.allocations[*handle = ++m.handles] = size);
  DEFINE(cuMemRelease, 10020, kNothing, (CUmemGenericAllocationHandle handle),
         Require(m.allocations.erase(handle), "not an allocation"));
  DEFINE(cuMemMap, 10020, kNothing,
         (CUdeviceptr start, size_t size, size_t, CUmemGenericAllocationHandle handle, Flags),
         Require(m.allocations.contains(handle) && m.allocations[handle] == size, "a wrong size"),
         ReservationOf(start, size).second.mapped += size);
  DEFINE(cuMemSetAccess, 10020, kNothing,
         (CUdeviceptr start, size_t size, const CUmemAccessDesc* access, size_t count), {
           Require(ReservationOf(start, size).second.mapped == size, "it is not all mapped");
           Require(count == 1 && access->location.id == 7 &&
                       access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
                   "no access for this GPU");
           m.device[start] = {size, new char[size]()};
         });
  DEFINE(cuMemUnmap, 10020, kNothing, (CUdeviceptr start, size_t size), {
    auto& [first, reservation] = ReservationOf(start, size);
    reservation.mapped -= size;
    if (const auto region = m.device.extract(first)) delete[] region.mapped().bytes;
  });
}

void DefineMemory(Table& table) {
  DEFINE(cuMemAlloc, 3020, kContextCurrent, (CUdeviceptr * memory, size_t size),
         RequireQuietEngine(), *memory = m.Allocate(size));
  DEFINE(cuMemFree, 3020, kContextCurrent, (CUdeviceptr memory), RequireQuietEngine(),
         m.Free(memory));
  table["cuMemHostRegister"][6050] = reinterpret_cast<void*>(
      static_cast<PFN_cuMemHostRegister_v6050>([](void* host, size_t size, unsigned flags) {
        bool again = false, refused = false;
        const CUresult result = Call("cuMemHostRegister", kContextCurrent, [&] {
          RequireQuietEngine();
          Require(flags == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP), "flags");
          if ((refused = !m.MayPin(size))) return;
          const Region region{size, static_cast<char*>(host)};
          again = !m.pinned.emplace(reinterpret_cast<uintptr_t>(host), region).second;
          if (!again) m.mapped[ReserveUnreadable(size)] = region;
        });
        if (refused) return CUDA_ERROR_OUT_OF_MEMORY;
        return again ? CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED : result;
      }));
  DEFINE(cuMemHostUnregister, 4000, kContextCurrent, (void* host),
         Require(m.pinned.erase(reinterpret_cast<uintptr_t>(host)), "not registered"),
         std::erase_if(m.mapped, [&](const auto& region) {
           return region.second.bytes == host &&
                  munmap(reinterpret_cast<void*>(region.first), region.second.size) == 0;
         }));
  DEFINE(cuMemHostGetDevicePointer, 3020, kContextCurrent,
         (CUdeviceptr * out, void* host, unsigned), {
           *out = 0;
           for (const auto& [address, region] : m.mapped)
             *out = region.bytes == host ? address : *out;
           Require(*out, "not registered");
         });
}

void DefineCopies(Table& table) {
  DEFINE(
      cuMemcpyHtoDAsync, 3020, kContextCurrent,
      (CUdeviceptr to, const void* from, size_t size, CUstream stream),
      m.QueueCopy("cuMemcpyHtoDAsync", stream, to, reinterpret_cast<uintptr_t>(from), size, true));
  DEFINE(
      cuMemcpyDtoHAsync, 3020, kContextCurrent,
      (void* to, CUdeviceptr from, size_t size, CUstream stream),
      m.QueueCopy("cuMemcpyDtoHAsync", stream, from, reinterpret_cast<uintptr_t>(to), size, false));
  DEFINE(cuMemcpyBatchAsync, 12080, kContextCurrent,
         (CUdeviceptr * to, CUdeviceptr * from, size_t* sizes, size_t count,
          CUmemcpyAttributes* attributes, size_t* starts, size_t kinds, size_t* failed,
          CUstream stream),
         *failed = SIZE_MAX, QueueBatch(to, from, sizes, count, attributes, starts, kinds, stream));
  DEFINE(cuMemcpyBatchAsync, 13000, kContextCurrent,
         (CUdeviceptr * to, CUdeviceptr * from, size_t* sizes, size_t count,
          CUmemcpyAttributes* attributes, size_t* starts, size_t kinds, CUstream stream),
         QueueBatch(to, from, sizes, count, attributes, starts, kinds, stream));

  DEFINE(cuModuleLoadData, 2000, kContextCurrent, (CUmodule * module, const void* image),
         RequireQuietEngine(),
         Require(std::strstr(static_cast<const char*>(image), ".entry ucm_copy("), "not our PTX"),
         m.modules.insert(*module = m.NewHandle<CUmodule>()));
  DEFINE(cuModuleUnload, 2000, kContextCurrent, (CUmodule module),
         Require(m.modules.erase(module), "not a module"));
  DEFINE(cuModuleGetFunction, 2000, kContextCurrent,
         (CUfunction * kernel, CUmodule module, const char* name),
         Require(m.modules.contains(module) && name == std::string("ucm_copy"), "no such kernel"),
         *kernel = kKernel);
  DEFINE(cuLaunchKernel, 4000, kContextCurrent,
         (CUfunction kernel, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
          unsigned y, unsigned z, unsigned, CUstream stream, void** arguments, void**),
         {
           Require(kernel == kKernel && !m.modules.empty(), "not a loaded kernel");
           Require(blocks && threads && threads <= 1024 && grid_y * grid_z * y * z == 1,
                   "bad grid");
           const auto ops = *static_cast<CUdeviceptr*>(arguments[0]);
           const auto count = *static_cast<uint32_t*>(arguments[1]);
           m.Enqueue(m.OwnQueue(stream), "cuLaunchKernel",
                     [=] { RunKernel(ops, count, blocks, threads); });
         });
}

const Table& Functions() {
  static const Table& functions = *[] {
    auto* table = new Table;
    for (auto define :
         {DefineContexts, DefineStreams, DefineVirtualMemory, DefineMemory, DefineCopies})
      define(*table);
    return table;
  }();
  return functions;
}

}  // namespace
}  // namespace stand_in

using stand_in::m;

__attribute__((visibility("default"))) CUresult cuGetProcAddress(const char* name, void** address,
                                                                 int version, cuuint64_t flags,
                                                                 CUdriverProcAddressQueryResult*) {
  using namespace stand_in;
  const Table& functions = Functions();
  return Call("cuGetProcAddress", kNothing, [&] {
    Require(version <= m.version, "the version is newer than the driver");
    Require(flags == CU_GET_PROC_ADDRESS_LEGACY_STREAM, "stream 0 has to be torch's default");
    Require(functions.contains(name), "the store has no business with that function");
    const auto newer = functions.at(name).upper_bound(version);
    *address = newer == functions.at(name).begin() ? nullptr : std::prev(newer)->second;
  });
}

void StandInReset(int version) {
  std::lock_guard lock(m.mutex);
  m.version = version;
  m.calls = {}, m.failures = {}, m.corrupting = m.violation = "";
  m.broken = {}, m.microseconds = {}, m.attributes = {}, m.adopted = {};
  m.most_pinned_at_once = m.most_pinned = SIZE_MAX;
  m.Heal();
  m.capturing = m.capturing_default_stream = false;
  m.streams[nullptr] = std::make_shared<stand_in::Queue>();
}

void StandInFail(const char* function, int skip) {
  std::lock_guard lock(m.mutex);
  m.failures[function] = skip;
}

void StandInBreak(const char* function) {
  std::lock_guard lock(m.mutex);
  m.broken.insert(function);
}

void StandInHang(const char* function) {
  std::lock_guard lock(m.mutex);
  m.hanging.insert(function);
}

void StandInHeal() {
  std::lock_guard lock(m.mutex);
  m.Heal();
}

void StandInSlow(const char* function, int microseconds) {
  std::lock_guard lock(m.mutex);
  m.microseconds[function] = microseconds;
}

void StandInLimitPinning(size_t at_once, size_t in_all) {
  std::lock_guard lock(m.mutex);
  m.most_pinned_at_once = at_once, m.most_pinned = in_all;
}

void StandInSetAttribute(int attribute, int value) {
  std::lock_guard lock(m.mutex);
  m.attributes[attribute] = value;
}

const char* StandInFunctions() {
  static const std::string& names = *[] {
    auto* all = new std::string("cuGetProcAddress ");
    for (const auto& [name, versions] : stand_in::Functions()) *all += name + " ";
    return all;
  }();
  return names.c_str();
}

void StandInCorrupt(const char* function) {
  std::lock_guard lock(m.mutex);
  m.corrupting = function;
}

size_t StandInCalls(const char* function) {
  std::lock_guard lock(m.mutex);
  return m.calls[function];
}

const char* StandInViolation() {
  std::lock_guard lock(m.mutex);
  return m.violation.c_str();
}

size_t StandInLiveResources() {
  std::lock_guard lock(m.mutex);
  return m.streams.size() - 1 + m.events.size() + m.modules.size() + m.device.size() +
         m.pinned.size() + m.reservations.size() + m.allocations.size() + m.context_references;
}

size_t StandInQueuedCopies() {
  std::lock_guard lock(m.mutex);
  size_t queued = 0;
  for (const auto& [stream, queue] : m.streams) queued += stream ? queue->work.size() : 0;
  return queued;
}

uintptr_t StandInAllocate(size_t size) {
  std::lock_guard lock(m.mutex);
  return m.Allocate(size);
}

void StandInFree(uintptr_t memory) {
  std::lock_guard lock(m.mutex);
  m.Free(memory);
}

void StandInAdopt(void* memory, size_t size) {
  std::lock_guard lock(m.mutex);
  m.adopted.erase(reinterpret_cast<uintptr_t>(memory));
  if (size) m.adopted[reinterpret_cast<uintptr_t>(memory)] = {size, static_cast<char*>(memory)};
}

void* StandInPeek(uintptr_t memory) {
  std::lock_guard lock(m.mutex);
  return m.device.Find(memory, 1);
}

void StandInCompute(uintptr_t memory, const void* data, size_t size) {
  std::lock_guard lock(m.mutex);
  m.Enqueue(*m.streams[nullptr], "compute",
            [memory, copy = std::string(static_cast<const char*>(data), size)] {
              std::memcpy(m.device.Find(memory, copy.size()), copy.data(), copy.size());
            });
}

void StandInCapture(bool active, bool default_stream) {
  std::lock_guard lock(m.mutex);
  m.capturing = active;
  m.capturing_default_stream = active && default_stream;
}
