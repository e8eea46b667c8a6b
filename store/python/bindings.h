// What the source files of the extension module share. Each file binds one area of the store.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "stages/cache/policy/policy_state.h"
#include "ucm/agents.h"
#include "ucm/faulty_file_system.h"
#include "ucm/stage.h"

namespace ucm {

using NoGil = nanobind::call_guard<nanobind::gil_scoped_release>;

// A handle is the C++ side of a Python object. Store threads hold only what a handle points to,
// and never a Python object, so they never need the GIL.

struct MemoryHandle {
  explicit MemoryHandle(std::shared_ptr<Memory> m) : memory(std::move(m)) {}
  MemoryHandle(const MemoryHandle&) = delete;
  ~MemoryHandle();

  const std::shared_ptr<Memory> memory;
  // The tensors or buffer that `memory` points into. They are released after Memory::Revoke().
  nanobind::object owner;
};

struct FenceHandle {
  std::shared_ptr<Fence> fence;  // Null if there is nothing to wait for.
};

struct AgentsHandle {
  std::shared_ptr<Agents> agents;
};

struct PolicyStateHandle {
  std::shared_ptr<PolicyState> state = std::make_shared<PolicyState>();
};

struct FaultsHandle {
  std::shared_ptr<FaultyFileSystem> files = std::make_shared<FaultyFileSystem>();
};

// Builds the stages that `config`, a Python StoreConfig, asks for, and returns the first stage.
// Each of the three handles may be null.
std::unique_ptr<Stage> NewPipeline(nanobind::handle config,
                                   const std::vector<nanobind::bytes>& roots, size_t cache_bytes,
                                   FaultsHandle* faults, AgentsHandle* mooncake,
                                   PolicyStateHandle* policy_state);

void BindDevices(nanobind::module_& m);
void BindStages(nanobind::module_& m);
void BindStore(nanobind::module_& m);
void BindTools(nanobind::module_& m);
void BindBenchmarkTimers(nanobind::module_& m);

}  // namespace ucm
