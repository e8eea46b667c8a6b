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

#include "benchmark_timers.h"
#include "device_bindings.h"
#include "stages/cache/policy/policy_state.h"
#include "stages/posix/mount.h"
#include "tool_bindings.h"
#include "ucm/agents.h"
#include "ucm/cache_stage.h"
#include "ucm/faulty_file_system.h"
#include "ucm/mooncake_stage.h"
#include "ucm/placement.h"
#include "ucm/posix_stage.h"
#include "ucm/store.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ucm {
namespace {

using PyPartition = std::tuple<nb::bytes, uint32_t, uint32_t>;
using PyUse = std::pair<int64_t, size_t>;

// Closing waits for copies, and a portable device's need the GIL.
struct StoreHandle final : Store {
  using Store::Store;
  ~StoreHandle() {
    nb::gil_scoped_release release;
    Close(Clock::duration::zero());
  }
};

struct AgentsHandle {
  std::shared_ptr<Agents> agents;
};

struct PolicyStateHandle {
  std::shared_ptr<PolicyState> policy_state = std::make_shared<PolicyState>();
};

struct MountHandle {
  std::shared_ptr<Mount> mount;
};

struct FaultsHandle {
  std::shared_ptr<FaultyFileSystem> files = std::make_shared<FaultyFileSystem>();
};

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
      .def("stalled", &Task::Stalled)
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

std::vector<std::string> ToStrings(const std::vector<nb::bytes>& all) {
  std::vector<std::string> strings;
  for (const nb::bytes& each : all) strings.emplace_back(each.c_str(), each.size());
  return strings;
}

void BindAgents(nb::module_& m) {
  using Strings = const std::vector<nb::bytes>&;
  nb::class_<AgentsHandle>(m, "Agents")
      .def(
          "__init__",
          [](AgentsHandle* self, const std::string& name, Strings caller, Strings lender,
             Strings environment, double probe_timeout, double call_timeout) {
            new (self) AgentsHandle{
                StartAgents({name, ToStrings(caller), ToStrings(lender), ToStrings(environment),
                             Seconds(probe_timeout), Seconds(call_timeout)})};
          },
          "name"_a, "caller"_a, "lender"_a, "environment"_a, "probe_timeout"_a, "call_timeout"_a)
      .def(
          "await_start",
          [](AgentsHandle& self, double timeout) {
            return self.agents->AwaitStart(Seconds(timeout));
          },
          NoGil());
}

void BindPolicyState(nb::module_& m) {
  nb::class_<PolicyStateHandle>(m, "Lessons")
      .def(nb::init<>())
      .def("restore",
           [](PolicyStateHandle& self, const nb::bytes& bytes) {
             return self.policy_state->Restore({bytes.c_str(), bytes.size()});
           })
      .def("take_snapshot", [](PolicyStateHandle& self) {
        const std::string bytes = self.policy_state->TakeSnapshot();
        return nb::bytes(bytes.data(), bytes.size());
      });
}

void BindMount(nb::module_& m) {
  nb::class_<MountHandle>(m, "Mount")
      .def("__init__",
           [](MountHandle* self, const nb::bytes& root) {
             new (self) MountHandle{Mount::Of({root.c_str(), root.size()})};
           })
      .def("open", [](const MountHandle& self) {
        // Not through nanobind's guard: at exit, Python ends a daemon thread that asks for the GIL
        // by unwinding its stack, which aborts the process from inside a destructor.
        const auto mount = self.mount;
        PyThreadState* thread = PyEval_SaveThread();
        const int result = mount->Open();
        PyEval_RestoreThread(thread);
        if (result >= 0) return result;
        PyErr_SetObject(PyExc_OSError, nb::make_tuple(-result, ErrorText(result)).ptr());
        throw nb::python_error();
      });
}

// `config` is a StoreConfig.
std::unique_ptr<Stage> NewPipeline(nb::handle config, const std::vector<nb::bytes>& roots,
                                   size_t cache_bytes, FaultsHandle* faults, AgentsHandle* mooncake,
                                   PolicyStateHandle* policy_state) {
  const auto flag = [](nb::handle in, const char* key) { return nb::cast<bool>(in.attr(key)); };
  const auto count = [](nb::handle in, const char* key) { return nb::cast<size_t>(in.attr(key)); };
  const auto number = [](nb::handle in, const char* key) { return nb::cast<double>(in.attr(key)); };
  const size_t threads = count(config, "posix_data_trans_concurrency");
  const size_t queued = count(config, "max_queued_blocks");
  const size_t buffer_bytes = count(config, "io_buffer_mb") << 20;
  const auto max_age = std::chrono::ceil<Clock::duration>(
      std::chrono::duration<double, std::ratio<3600>>(number(config, "max_age_hours")));
  const nb::object limits = config.attr("store_health");
  const HealthOptions health{
      .probe_interval =
          Seconds(flag(limits, "enabled") * number(limits, "health_check_interval_s")),
      .probe_timeout = Seconds(number(limits, "health_check_timeout_s")),
      .probe_failures = count(limits, "failure_threshold"),
      .probe_window = count(limits, "health_window_size"),
      .passive_failures =
          flag(limits, "passive_enabled") * count(limits, "passive_failure_threshold"),
      .passive_window = Seconds(number(limits, "passive_window_s")),
      .initial_cooldown = Seconds(number(limits, "initial_cooldown_s")),
      .max_cooldown = Seconds(number(limits, "max_cooldown_s")),
      .backoff = number(limits, "backoff_factor"),
      .stable_after = Seconds(number(limits, "stable_reset_after_s")),
  };

  std::unique_ptr<Stage> stage;
  if (!roots.empty()) {
    PosixOptions options{
        .roots = ToStrings(roots),
        .direct_io = flag(config, "io_direct"),
        .transfer_threads = threads,
        .lookup_threads = count(config, "posix_lookup_concurrency"),
        .max_queued_blocks = queued,
        .buffer_bytes = buffer_bytes,
        .health = health,
        .capacity_bytes = count(config, "capacity_bytes"),
        .compress = flag(config, "compresses"),
        .max_age = max_age,
        .sweeps = flag(config, "sweeps"),
    };
    stage = NewPosixStage(options, faults ? faults->files : LocalFileSystem());
  }
  if (mooncake) {
    stage = NewMooncakeStage({threads, queued, buffer_bytes, health}, mooncake->agents,
                             std::move(stage));
  }
  if (!flag(config, "has_memory_tier")) return stage;
  return NewCacheStage(
      {cache_bytes, count(config, "cache_stream_number"), threads, queued, max_age},
      std::move(stage),
      policy_state ? NewLearnedPolicy(policy_state->policy_state) : NewLruPolicy());
}

Transfer ToTransfer(const PyPartition& partition, const std::vector<nb::bytes>& hashes,
                    const MemoryHandle& memory, std::vector<size_t> slots, PyUse use) {
  return {ToPartition(partition), ToHashes(hashes), memory.memory, std::move(slots), {}, nullptr,
          {use.first, use.second}};
}

void BindStore(nb::module_& m) {
  nb::class_<StoreHandle>(m, "Store")
      .def(
          "__init__",
          [](StoreHandle* self, nb::handle config, const std::vector<nb::bytes>& roots,
             size_t cache_bytes, FaultsHandle* faults, AgentsHandle* mooncake,
             PolicyStateHandle* policy_state) {
            new (self) StoreHandle(
                NewPipeline(config, roots, cache_bytes, faults, mooncake, policy_state));
          },
          "config"_a, "roots"_a, "cache_bytes"_a, "faults"_a.none(),
          "mooncake"_a.none() = nb::none(), "lessons"_a.none() = nb::none())
      .def(
          "prepare",
          [](StoreHandle& store, const MemoryHandle& memory) { store.Prepare(*memory.memory); },
          NoGil())
      .def("lookup",
           [](StoreHandle& store, const std::vector<PyPartition>& partitions,
              const std::vector<nb::bytes>& hashes, bool prefix, double timeout, bool fresh) {
             Query query{{}, ToHashes(hashes), prefix, fresh};
             for (const auto& each : partitions) query.partitions.push_back(ToPartition(each));
             nb::gil_scoped_release release;
             return store.Lookup(std::move(query), Seconds(timeout));
           })
      .def(
          "load",
          [](StoreHandle& store, const PyPartition& partition, const std::vector<nb::bytes>& hashes,
             const MemoryHandle& memory, std::vector<size_t> slots, PyUse use, double timeout,
             const FenceHandle& after, std::pair<size_t, size_t> parts) {
            Transfer transfer = ToTransfer(partition, hashes, memory, std::move(slots), use);
            nb::gil_scoped_release release;
            transfer.parts = {parts.first, parts.second};
            transfer.after = after.fence;
            return store.Load(std::move(transfer), Seconds(timeout));
          })
      .def("dump",
           [](StoreHandle& store, const PyPartition& partition,
              const std::vector<nb::bytes>& hashes, const MemoryHandle& memory,
              std::vector<size_t> slots, PyUse use, double timeout, const FenceHandle& after) {
             Transfer transfer = ToTransfer(partition, hashes, memory, std::move(slots), use);
             nb::gil_scoped_release release;
             transfer.after = after.fence;
             return store.Dump(std::move(transfer), Seconds(timeout));
           })
      .def(
          "prefetch",
          [](StoreHandle& store, const PyPartition& partition, const std::vector<nb::bytes>& hashes,
             const MemoryHandle& memory, PyUse use, double timeout) {
            Transfer transfer = ToTransfer(partition, hashes, memory, {}, use);
            nb::gil_scoped_release release;
            return store.Prefetch(std::move(transfer), Seconds(timeout));
          })
      .def("touch",
           [](StoreHandle& store, const PyPartition& partition,
              const std::vector<nb::bytes>& hashes, PyUse use) {
             store.Touch(ToPartition(partition), ToHashes(hashes), {use.first, use.second});
           })
      .def("clear_cache", &Store::ClearMemoryTier, NoGil())
      .def("cache_changes",
           [](StoreHandle& store) {
             nb::list changes;
             for (const auto& [address, entered] : store.TakeMemoryTierChanges()) {
               changes.append(nb::make_tuple(address.partition.group,
                                             nb::bytes(address.hash.data(), address.hash.size()),
                                             entered));
             }
             return changes;
           })
      .def("health",
           [](StoreHandle& store) {
             const Health health = store.CheckHealth();
             return std::pair(static_cast<int>(health.state), Text(health.detail));
           })
      .def("stats",
           [](const StoreHandle& store) {
             nb::dict stats;
             for (const auto& [stage, c] : store.counters()) {
               stats[stage.c_str()] = std::vector<uint64_t>{
                   c->lookup_blocks, c->lookup_hits,    c->loaded_blocks,  c->loaded_bytes,
                   c->dumped_blocks, c->dumped_bytes,   c->damaged_blocks, c->errors,
                   c->used_bytes,    c->capacity_bytes, c->stalled};
             }
             return stats;
           })
      .def("take_notices",
           [](StoreHandle& store) {
             nb::list notices;
             for (const std::string& notice : store.TakeNotices()) notices.append(Text(notice));
             return notices;
           })
      .def("close", [](StoreHandle& store, double drain) { store.Close(Seconds(drain)); }, NoGil());
}

}  // namespace
}  // namespace ucm

NB_MODULE(_native, m) {
  // Engines exit without collecting their objects, which is no leak of ours.
  nb::set_leak_warnings(false);
  ucm::BindTask(m);
  ucm::BindDevices(m);
  ucm::BindFaults(m);
  ucm::BindAgents(m);
  ucm::BindPolicyState(m);
  ucm::BindMount(m);
  ucm::BindStore(m);
  ucm::BindTools(m);
  m.def("place_threads", &ucm::PlaceThreads);
  m.def("place_buffers", &ucm::PlaceBuffers, "node"_a.none());
  m.def("time_checksum", [](const nb::bytes& data, size_t rounds) {
    return ucm::TimeChecksum({static_cast<const std::byte*>(data.data()), data.size()}, rounds);
  });
  m.def("time_codec",
        [](const nb::bytes& data, size_t part_size, size_t element_size, size_t rounds) {
          return ucm::TimeCodec({static_cast<const std::byte*>(data.data()), data.size()},
                                part_size, element_size, rounds);
        });
}
