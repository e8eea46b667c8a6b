#include "devices/cuda/driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace ucm::cuda {
namespace {

constexpr int kBaseline = 12000;
// This flag makes stream 0 the legacy default stream, as it is in torch.
constexpr int kLegacyDefaultStream = 1;

}  // namespace

Driver::Driver() {
  // The library is never unloaded, because the engine uses it too.
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error(std::string("cannot load the CUDA driver: ") + dlerror());
  const auto find = reinterpret_cast<Result (*)(const char*, void**, int, uint64_t, int*)>(
      dlsym(library, "cuGetProcAddress_v2"));
  if (!find) throw std::runtime_error("the CUDA driver is older than CUDA 12.0");

  // cuGetProcAddress returns the signature of the requested version, even from a later driver.
  const auto resolve = [&]<typename Call>(Call& call, const char* name, int version) {
    void* address = nullptr;
    if (find(name, &address, version, kLegacyDefaultStream, nullptr) != 0 || !address) {
      throw std::runtime_error(std::string("the CUDA driver has no ") + name);
    }
    call = reinterpret_cast<Call>(address);
  };
#define RESOLVE(call) resolve(call, #call, kBaseline)
  RESOLVE(cuGetErrorName);
  RESOLVE(cuInit);
  RESOLVE(cuDeviceGet);
  RESOLVE(cuDeviceGetAttribute);
  RESOLVE(cuDevicePrimaryCtxRetain);
  RESOLVE(cuDevicePrimaryCtxRelease);
  RESOLVE(cuCtxPushCurrent);
  RESOLVE(cuCtxPopCurrent);
  RESOLVE(cuThreadExchangeStreamCaptureMode);
  RESOLVE(cuStreamCreate);
  RESOLVE(cuStreamDestroy);
  RESOLVE(cuStreamSynchronize);
  RESOLVE(cuStreamIsCapturing);
  RESOLVE(cuEventCreate);
  RESOLVE(cuEventDestroy);
  RESOLVE(cuEventRecord);
  RESOLVE(cuEventQuery);
  RESOLVE(cuEventSynchronize);
  RESOLVE(cuMemAlloc);
  RESOLVE(cuMemFree);
  RESOLVE(cuMemGetAllocationGranularity);
  RESOLVE(cuMemAddressReserve);
  RESOLVE(cuMemAddressFree);
  RESOLVE(cuMemCreate);
  RESOLVE(cuMemRelease);
  RESOLVE(cuMemMap);
  RESOLVE(cuMemUnmap);
  RESOLVE(cuMemSetAccess);
  RESOLVE(cuMemHostRegister);
  RESOLVE(cuMemHostUnregister);
  RESOLVE(cuMemHostGetDevicePointer);
  RESOLVE(cuMemcpyHtoDAsync);
  RESOLVE(cuMemcpyDtoHAsync);
  RESOLVE(cuModuleLoadData);
  RESOLVE(cuModuleUnload);
  RESOLVE(cuModuleGetFunction);
  RESOLVE(cuLaunchKernel);
  Result (*cuDriverGetVersion)(int*);
  RESOLVE(cuDriverGetVersion);
#undef RESOLVE

  int version = 0;
  Check("cuDriverGetVersion", cuDriverGetVersion(&version));
  if (version >= 13000) {
    resolve(batch_v13, "cuMemcpyBatchAsync", 13000);
  } else if (version >= 12080) {
    resolve(batch_v12, "cuMemcpyBatchAsync", 12080);
  }
}

void Driver::Check(const char* call, Result result) const {
  if (result == 0) return;
  const char* name = nullptr;
  const bool known = cuGetErrorName(result, &name) == 0 && name;
  throw std::runtime_error(std::string(call) + " failed with " +
                           (known ? name : "error " + std::to_string(result)));
}

}  // namespace ucm::cuda
