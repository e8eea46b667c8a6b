// Runs a conformance test on every pipeline, and on every kind of device.
#pragma once

#include <cstring>

#include "devices/portable_device.h"
#include "store_fixture.h"
#include "ucm/cuda_device.h"

namespace ucm::testing {

enum class Pipelines { kAll, kWithFiles };
using Body = void (*)(StoreFixture&);

// Serves a portable device in place of torch. The staging buffer is so small that some runs are
// split.
inline void ServeByMemcpy(PortableDevice& device) {
  std::vector<std::byte> staging(7000);
  while (const CopyBatch* batch = device.queue.Take()) {
    const bool to_engine = batch->direction == Device::Direction::kToEngine;
    for (const StagedRuns& staged : StagedRuns::Split(batch->runs, staging.size())) {
      if (to_engine) staged.Pack(staging.data());
      for (std::byte* at = staging.data(); const Device::Run& run : staged.runs()) {
        auto* engine = reinterpret_cast<std::byte*>(run.engine);
        std::memcpy(to_engine ? engine : at, to_engine ? at : engine, run.size);
        at += run.size;
      }
      if (!to_engine) staged.Unpack(staging.data());
    }
    device.queue.End(*batch, {});
  }
}

inline void RunOnPipeline(const std::string& pipeline, Body body) {
  StoreFixture fixture;
  fixture.options.compress = pipeline.starts_with("Compress");
  fixture.cache_bytes = pipeline.starts_with("Cache") ? 4 << 20 : 0;
  fixture.mooncake = pipeline == Containing("Mooncake");
  if (!pipeline.ends_with("Posix")) fixture.options.roots.clear();
  fixture.Reopen();
  body(fixture);
}

inline void RunOnDevice(const std::string& device, const std::string& pipeline, Body body) {
  StandInReset(13000);
  std::shared_ptr<PortableDevice> portable;
  std::vector<std::jthread> copy_threads;
  // This runs before the threads are joined, also when an assertion throws.
  const std::shared_ptr<void> restore(nullptr, [&](void*) {
    if (portable) portable->queue.Close();
    Slots::device = HostDevice();
  });
  if (device == "portable") {
    Slots::device = portable = std::make_shared<PortableDevice>("host", "memcpy", 2, 60s);
    for (int i = 0; i < 2; ++i) copy_threads.emplace_back(ServeByMemcpy, std::ref(*portable));
  } else if (device == "cuda") {
    Slots::device = NewCudaDevice({0, 2, CudaCopy::kBatch, 60s});
  }
  RunOnPipeline(pipeline, body);
  REQUIRE(DriverViolation() == "");
}

// Runs `body` in a subcase for each pipeline and device, with a name such as "Cache|Posix on cuda".
// A new stage is tested by adding its pipelines here, and to RunOnPipeline().
inline void ForEachPipeline(Pipelines which, Body body) {
  for (const std::string device : {"host", "portable", "cuda"}) {
    for (const std::string pipeline :
         {"Posix", "Compress|Posix", "Cache|Posix", "Cache", "Mooncake", "Mooncake|Posix",
          "Cache|Mooncake", "Cache|Mooncake|Posix"}) {
      if (which == Pipelines::kWithFiles && !pipeline.ends_with("Posix")) continue;
      // Only the first stage uses the device, so one pipeline for each first stage is enough.
      const bool covers_devices =
          pipeline == "Posix" || pipeline == "Cache|Posix" || pipeline == "Mooncake|Posix";
      if (device != "host" && !covers_devices) continue;
      const std::string name = pipeline + " on " + device;
      SUBCASE(name.c_str()) { RunOnDevice(device, pipeline, body); }
    }
  }
}

}  // namespace ucm::testing
