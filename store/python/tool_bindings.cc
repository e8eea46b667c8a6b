// Binds the store's code that command-line tools run: the cache policies for `ucm-adapt replay`,
// and block verification for `ucm-adapt store`.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>

#include <cstring>
#include <stdexcept>

#include "bindings.h"
#include "conversions.h"
#include "format/chunk_file.h"
#include "stages/batch.h"
#include "stages/cache/policy/replay.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ucm {
namespace {

struct TraceHandle {
  Trace trace;
};

size_t Hits(const TraceHandle& self, const std::string& policy, size_t capacity,
            size_t chunk_blocks, const Progress& progress) {
  if (chunk_blocks == 0) throw std::invalid_argument("a chunk needs at least one block");
  if (policy == "optimal") return ReplayOptimal(self.trace, capacity, progress);
  if (policy == "lru") return Replay(self.trace, capacity, *NewLruPolicy(), chunk_blocks, progress);
  if (policy == "learned")
    return Replay(self.trace, capacity, *NewLearnedPolicy(nullptr), chunk_blocks, progress);
  throw std::invalid_argument("there is no policy " + policy);
}

std::pair<int, std::string> CheckBlock(const nb::bytes& file, const nb::bytes& ns,
                                       const nb::bytes& hash, uint32_t group, uint32_t shard,
                                       const std::optional<nb::bytes>& owner) {
  Address address{{}, {{}, group, shard}};
  if (ns.size() != sizeof(NamespaceId) || hash.size() != sizeof(Hash)) {
    throw std::invalid_argument("a namespace has 16 bytes, and a hash 32");
  }
  std::memcpy(address.partition.ns.data(), ns.data(), ns.size());
  std::memcpy(address.hash.data(), hash.data(), hash.size());
  if (owner) address.partition.owner = FixedBytes<OwnerTag>(*owner, "an owner tag");
  const auto bytes = AsSpan(file);
  nb::gil_scoped_release release;
  const Status status = CatchAsStatus([&] { return ChunkFile::Check(address, bytes); });
  return {static_cast<int>(status.outcome), status.error};
}

}  // namespace

void BindTools(nb::module_& m) {
  nb::class_<TraceHandle>(m, "Trace")
      .def(nb::init<>())
      .def("append",
           [](TraceHandle& self, const nb::bytes& ids) {
             const auto* first = static_cast<const uint64_t*>(ids.data());
             self.trace.emplace_back(first, first + ids.size() / sizeof(uint64_t));
           })
      .def("hits", &Hits, NoGil());
  m.def("check_block", &CheckBlock, "file"_a, "namespace"_a, "hash"_a, "group"_a, "shard"_a,
        "owner"_a.none() = nb::none());
}

}  // namespace ucm
