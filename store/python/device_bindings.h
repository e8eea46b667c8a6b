// The bindings of devices and of the memory on them.
#pragma once

#include <nanobind/nanobind.h>

#include "ucm/memory.h"

namespace ucm {

using NoGil = nanobind::call_guard<nanobind::gil_scoped_release>;

// Store threads hold only what these handles point to, never a Python object, so they never
// need the GIL.
struct MemoryHandle {
  explicit MemoryHandle(std::shared_ptr<Memory> m) : memory(std::move(m)) {}
  MemoryHandle(const MemoryHandle&) = delete;
  ~MemoryHandle();

  const std::shared_ptr<Memory> memory;
  nanobind::object owner;  // released after the memory is revoked
};

struct FenceHandle {
  std::shared_ptr<Fence> fence;  // null if there is nothing to wait for
};

// Capped at a year, which the clock can add without overflowing.
Clock::duration Seconds(double seconds);

void BindDevices(nanobind::module_& m);

}  // namespace ucm
