// Binds Store, the Task that its requests return, and the placement of its threads and buffers.
#include "bindings.h"
#include "conversions.h"
#include "ucm/placement.h"
#include "ucm/store.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ucm {
namespace {

// The time and the depth of a Use.
using PyUse = std::pair<int64_t, size_t>;

// The destructor releases the GIL, because closing waits for copies, and a portable device's copies
// need the GIL.
struct StoreHandle final : Store {
  using Store::Store;
  ~StoreHandle() {
    nb::gil_scoped_release release;
    Close(Clock::duration::zero());
  }
};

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

Transfer ToTransfer(const PyPartition& partition, const std::vector<nb::bytes>& hashes,
                    const MemoryHandle& memory, std::vector<size_t> slots, PyUse use) {
  return {{ToPartition(partition), ToHashes(hashes), {use.first, use.second}},
          memory.memory,
          std::move(slots)};
}

}  // namespace

void BindStore(nb::module_& m) {
  BindTask(m);
  m.def("place_threads", &PlaceThreads);
  m.def("place_buffers", &PlaceBuffers, "node"_a.none());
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
          "mooncake"_a.none() = nb::none(), "policy_state"_a.none() = nb::none())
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
      .def("lookup_prefix",
           [](StoreHandle& store, const std::vector<PyPartition>& partitions,
              const std::vector<nb::bytes>& hashes, size_t chunk_blocks, size_t first, bool exact,
              bool fresh, double timeout) {
             PrefixQuery query{{}, ToHashes(hashes), chunk_blocks, first, exact, fresh};
             for (const auto& each : partitions) query.partitions.push_back(ToPartition(each));
             nb::gil_scoped_release release;
             return store.LookupPrefix(std::move(query), Seconds(timeout));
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
             store.Touch({ToPartition(partition), ToHashes(hashes), {use.first, use.second}});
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

}  // namespace ucm
