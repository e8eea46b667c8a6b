// What every tier of the store implements.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ucm/address.h"
#include "ucm/counters.h"
#include "ucm/health.h"
#include "ucm/memory.h"
#include "ucm/task.h"

namespace ucm {

// A block counts as present when it is present in every one of the partitions.
struct Query {
  std::vector<Partition> partitions;
  std::vector<Hash> hashes;
  // Only the leading run of hits matters, so blocks after a miss may be reported as missing.
  bool prefix = false;
  // Another host may just have stored them, so a "not found" that this host remembers is doubted.
  bool fresh = false;
};

// When a run of a chain's blocks was used. Eviction takes the oldest use first, and within one
// use the deepest block, since a block is no good without those before it.
struct Use {
  int64_t time_ns = 0;  // since the epoch
  size_t depth = 0;     // of the run's first block

  Use Of(size_t block) const { return {time_ns, depth + block}; }
  // Lower goes first. The step is the finest that common file systems keep in a time.
  int64_t Rank() const { return time_ns - 100 * static_cast<int64_t>(depth); }
};

// Block `hashes[i]` moves to or from `slots[i]`.
struct Transfer {
  Partition partition;
  std::vector<Hash> hashes;
  std::shared_ptr<Memory> memory;
  std::vector<size_t> slots;
  PartRange parts{};               // a dump takes them all
  std::shared_ptr<Fence> after{};  // if set, no copy starts before it
  Use use{};
};

// Every method is thread-safe and returns without waiting on storage. A stage reports each
// block's outcome to the task, which is what callers wait on.
class Stage {
 public:
  virtual ~Stage() = default;

  // Sets up buffers for this memory's blocks, which can be slow and can throw. It precedes every
  // transfer, and is cheap once it has been done.
  virtual void Prepare(const Memory& memory) = 0;
  // Blocks that the task has already settled are passed over.
  virtual void Lookup(std::shared_ptr<Task> task, Query query) = 0;
  virtual void Load(std::shared_ptr<Task> task, Transfer transfer) = 0;
  virtual void Dump(std::shared_ptr<Task> task, Transfer transfer) = 0;
  // Records a use that moved no bytes. Loads and dumps record their own.
  virtual void Touch(const Partition& partition, const std::vector<Hash>& hashes, Use use) = 0;
  virtual Health CheckHealth() = 0;
  // Warnings for the operator that belong to no task. Each is returned once.
  virtual std::vector<std::string> TakeNotices() = 0;
  // Of this stage and those behind it.
  virtual CountersByStage ListCounters() = 0;
};

// The optional facet of a stage that keeps blocks in this process's memory.
class MemoryTier {
 public:
  struct Change {
    Address address;
    bool entered;
  };

  virtual ~MemoryTier() = default;

  // A load into the tier alone. The transfer has no slots; its memory gives the blocks' shape.
  virtual void Prefetch(std::shared_ptr<Task> task, Transfer transfer) = 0;
  virtual void Clear() = 0;
  // What has entered and left, in order, since the last call. The first call starts the record.
  virtual std::vector<Change> TakeChanges() = 0;
};

}  // namespace ucm
