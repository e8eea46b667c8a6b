// The part of the CUDA driver API that the store uses. It is declared here and loaded at run time,
// so that one build works with any driver from CUDA 12.0 on, and also without a driver. The tests'
// stand-in driver is built against the real cuda.h, which checks these declarations.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ucm::cuda {

using Result = int;
using Pointer = unsigned long long;
using Context = struct ContextTag*;
using Stream = struct StreamTag*;
using Event = struct EventTag*;
using Module = struct ModuleTag*;
using Function = struct FunctionTag*;

inline constexpr Result kNotReady = 600;
inline constexpr Result kAlreadyRegistered = 712;
inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr unsigned kSleepingUntimedEvent = 1 | 2;
inline constexpr unsigned kPortableMappedMemory = 1 | 2;
inline constexpr int kRelaxedCapture = 2;

enum class Attribute { kHostPointerForRegisteredMemory = 91, kVirtualMemory = 102 };

using Allocation = unsigned long long;

struct Location {
  int type = 1;  // CU_MEM_LOCATION_TYPE_DEVICE
  int device;
};

struct AllocationProperties {
  int type = 1;  // CU_MEM_ALLOCATION_TYPE_PINNED
  int handle_types = 0;
  Location location;
  void* windows_metadata = nullptr;
  unsigned char flags[8]{};
};

struct Access {
  Location location;
  int flags = 3;  // CU_MEM_ACCESS_FLAGS_PROT_READWRITE
};

struct CopyAttributes {
  int source_access_order = 1;  // CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
  int source_hint[2]{};
  int destination_hint[2]{};
  unsigned flags = 0;
};

struct Driver {
  // Loads libcuda.so.1 and resolves every function. Throws std::runtime_error.
  Driver();
  // Throws std::runtime_error, naming the call and the error, unless the result is success.
  void Check(const char* call, Result result) const;

  Result (*cuGetErrorName)(Result, const char**);
  Result (*cuInit)(unsigned);
  Result (*cuDeviceGet)(int*, int);
  Result (*cuDeviceGetAttribute)(int*, Attribute, int);
  Result (*cuDevicePrimaryCtxRetain)(Context*, int);
  Result (*cuDevicePrimaryCtxRelease)(int);
  Result (*cuCtxPushCurrent)(Context);
  Result (*cuCtxPopCurrent)(Context*);
  Result (*cuThreadExchangeStreamCaptureMode)(int*);
  Result (*cuStreamCreate)(Stream*, unsigned);
  Result (*cuStreamDestroy)(Stream);
  Result (*cuStreamSynchronize)(Stream);
  Result (*cuStreamIsCapturing)(Stream, int*);
  Result (*cuEventCreate)(Event*, unsigned);
  Result (*cuEventDestroy)(Event);
  Result (*cuEventRecord)(Event, Stream);
  Result (*cuEventQuery)(Event);
  Result (*cuEventSynchronize)(Event);
  Result (*cuMemAlloc)(Pointer*, size_t);
  Result (*cuMemFree)(Pointer);
  Result (*cuMemGetAllocationGranularity)(size_t*, const AllocationProperties*, int);
  Result (*cuMemAddressReserve)(Pointer*, size_t, size_t, Pointer, unsigned long long);
  Result (*cuMemAddressFree)(Pointer, size_t);
  Result (*cuMemCreate)(Allocation*, size_t, const AllocationProperties*, unsigned long long);
  Result (*cuMemRelease)(Allocation);
  Result (*cuMemMap)(Pointer, size_t, size_t, Allocation, unsigned long long);
  Result (*cuMemUnmap)(Pointer, size_t);
  Result (*cuMemSetAccess)(Pointer, size_t, const Access*, size_t);
  Result (*cuMemHostRegister)(void*, size_t, unsigned);
  Result (*cuMemHostUnregister)(void*);
  Result (*cuMemHostGetDevicePointer)(Pointer*, void*, unsigned);
  Result (*cuMemcpyHtoDAsync)(Pointer, const void*, size_t, Stream);
  Result (*cuMemcpyDtoHAsync)(void*, Pointer, size_t, Stream);
  Result (*cuModuleLoadData)(Module*, const void*);
  Result (*cuModuleUnload)(Module);
  Result (*cuModuleGetFunction)(Function*, Module, const char*);
  Result (*cuLaunchKernel)(Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                           unsigned, Stream, void**, void**);

  // cuMemcpyBatchAsync has two signatures, because CUDA 13 dropped the index of the failed copy. At
  // most one of these pointers is set.
  Result (*batch_v12)(Pointer*, Pointer*, size_t*, size_t, CopyAttributes*, size_t*, size_t,
                      size_t*, Stream) = nullptr;
  Result (*batch_v13)(Pointer*, Pointer*, size_t*, size_t, CopyAttributes*, size_t*, size_t,
                      Stream) = nullptr;
};

// Calls a function of `driver`, and throws if it fails.
#define UCM_CUDA(driver, call, ...) (driver).Check(#call, (driver).call(__VA_ARGS__))

}  // namespace ucm::cuda
