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

// A thread can hold this without keeping the store alive.
struct CollectorCounters {
  std::shared_ptr<const Counters> counters;

  std::vector<uint64_t> Read() const {
    const Counters& c = *counters;
    return {c.evicted_files, c.evicted_bytes, c.expired_files, c.limit_bytes, c.disk_limit_bytes};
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

// Hashes for a Partition, or a hash, a first block and a number of blocks for a ChunkPartition.
using PyChunks =
    std::variant<std::vector<nb::bytes>, std::vector<std::tuple<nb::bytes, int64_t, int64_t>>>;

std::pair<std::vector<Hash>, std::vector<Extent>> ToChunks(const PyChunks& chunks) {
  if (const auto* hashes = std::get_if<0>(&chunks)) return {ToHashes(*hashes), {}};
  std::vector<Hash> hashes;
  std::vector<Extent> extents;
  for (const auto& [hash, first, blocks] : std::get<1>(chunks)) {
    if (first < 0 || blocks < 1) {
      throw std::invalid_argument(
          "a chunk needs `first` of 0 or more and `blocks` of 1 or more, not " +
          std::to_string(first) + " and " + std::to_string(blocks));
    }
    hashes.push_back(FixedBytes<Hash>(hash, "a hash"));
    extents.push_back({static_cast<size_t>(first), static_cast<size_t>(blocks)});
  }
  return {std::move(hashes), std::move(extents)};
}

Usage ToUsage(const PyPartition& partition, const PyChunks& chunks, PyUse use) {
  auto [hashes, extents] = ToChunks(chunks);
  return {ToPartition(partition), std::move(hashes), {use.first, use.second}, std::move(extents)};
}

Transfer ToTransfer(const PyPartition& partition, const PyChunks& chunks,
                    const MemoryHandle& memory, std::vector<size_t> slots, PyUse use) {
  return {ToUsage(partition, chunks, use), memory.memory, std::move(slots)};
}

}  // namespace

void BindStore(nb::module_& m) {
  BindTask(m);
  m.def("place_threads", &PlaceThreads);
  m.def("place_buffers", &PlaceBuffers, "node"_a.none());
  nb::class_<CollectorCounters>(m, "CollectorCounters").def("read", &CollectorCounters::Read);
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
              const PyChunks& chunks, bool prefix, double timeout, bool fresh) {
             auto [hashes, extents] = ToChunks(chunks);
             Query query{{}, std::move(hashes), prefix, fresh, std::move(extents)};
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
      .def("load",
           [](StoreHandle& store, const PyPartition& partition, const PyChunks& chunks,
              const MemoryHandle& memory, std::vector<size_t> slots, PyUse use, double timeout,
              const FenceHandle& after, std::pair<size_t, size_t> parts) {
             Transfer transfer = ToTransfer(partition, chunks, memory, std::move(slots), use);
             nb::gil_scoped_release release;
             transfer.parts = {parts.first, parts.second};
             transfer.after = after.fence;
             return store.Load(std::move(transfer), Seconds(timeout));
           })
      .def("dump",
           [](StoreHandle& store, const PyPartition& partition, const PyChunks& chunks,
              const MemoryHandle& memory, std::vector<size_t> slots, PyUse use, double timeout,
              const FenceHandle& after, bool write_through) {
             Transfer transfer = ToTransfer(partition, chunks, memory, std::move(slots), use);
             transfer.write_through = write_through;
             nb::gil_scoped_release release;
             transfer.after = after.fence;
             return store.Dump(std::move(transfer), Seconds(timeout));
           })
      .def("prefetch",
           [](StoreHandle& store, const PyPartition& partition, const PyChunks& chunks,
              const MemoryHandle& memory, PyUse use, double timeout) {
             Transfer transfer = ToTransfer(partition, chunks, memory, {}, use);
             nb::gil_scoped_release release;
             return store.Prefetch(std::move(transfer), Seconds(timeout));
           })
      .def("touch", [](StoreHandle& store, const PyPartition& partition, const PyChunks& chunks,
                       PyUse use) { store.Touch(ToUsage(partition, chunks, use)); })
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
      .def("collector_counters",
           [](const StoreHandle& store) {
             const auto found = store.counters().find("posix");
             return CollectorCounters{found != store.counters().end()
                                          ? found->second
                                          : std::make_shared<const Counters>()};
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
