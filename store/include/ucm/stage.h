// The interface that every stage of a store's pipeline implements. In the store, a save is called a
// dump.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ucm/address.h"
#include "ucm/counters.h"
#include "ucm/health.h"
#include "ucm/memory.h"
#include "ucm/query.h"
#include "ucm/task.h"

namespace ucm {

// One request's use of consecutive blocks of a chain. A chain is the blocks of one token sequence,
// and a block's depth is its index there. Eviction takes the oldest use first. Within one use it
// takes the deepest block first, because a block is useless without the blocks before it.
struct Use {
  int64_t time_ns = 0;  // The time since the epoch.
  size_t depth = 0;     // The depth of the first block.

  // Returns the use of the block at this index among the used blocks.
  Use Of(size_t block) const { return {time_ns, depth + block}; }
  // The block with the earliest such time is evicted first. Each level of depth subtracts 100 ns,
  // which is the finest step in a time that all common file systems keep.
  int64_t EvictionTime() const { return time_ns - 100 * static_cast<int64_t>(depth); }
};

// The chunks of one partition that a request uses.
struct Usage {
  Partition partition;
  std::vector<Hash> hashes;
  Use use{};
  // The blocks that are used of each chunk. Format 1 has none: a hash names one block, whose
  // position is not stored.
  std::vector<Extent> extents{};

  Address AddressOf(size_t chunk) const { return {hashes[chunk], partition}; }
  Extent ExtentOf(size_t chunk) const { return extents.empty() ? Extent{} : extents[chunk]; }
  // In format 2, a chunk's depth is the position of its last block, so `use.depth` is ignored.
  Use UseOf(size_t chunk) const {
    return extents.empty() ? use.Of(chunk) : Use{use.time_ns, extents[chunk].end() - 1};
  }
  size_t Blocks() const {
    size_t blocks = 0;
    for (size_t chunk = 0; chunk < hashes.size(); ++chunk) blocks += ExtentOf(chunk).blocks;
    return blocks;
  }
  // Returns the usage of that chunk alone.
  Usage Only(size_t chunk) const {
    Usage one{partition, {hashes[chunk]}, UseOf(chunk)};
    if (!extents.empty()) one.extents = {extents[chunk]};
    return one;
  }
};

// A load or a dump. `slots` has a slot of `memory` for each block of each chunk, in order, and the
// task has an outcome for each of those blocks.
struct Transfer : Usage {
  std::shared_ptr<Memory> memory;
  std::vector<size_t> slots;
  PartRange parts{};               // The parts to load. A dump always takes every part.
  std::shared_ptr<Fence> after{};  // If set, no copy starts before this fence.
  bool write_through = true;       // If not set, a dump ends in the Cache stage.
};

// Every method is thread-safe, and returns without waiting for storage. A stage settles each block
// of the task when its outcome is known, and callers wait on the task.
class Stage {
 public:
  virtual ~Stage() = default;

  // Sets up buffers for this memory's blocks. Store calls it before every transfer. The first call
  // for a memory can be slow and can throw, and later calls are cheap.
  virtual void Prepare(const Memory& memory) = 0;
  // Skips the blocks that an earlier stage has already settled.
  virtual void Lookup(std::shared_ptr<Task> task, Query query) = 0;
  virtual void Load(std::shared_ptr<Task> task, Transfer transfer) = 0;
  virtual void Dump(std::shared_ptr<Task> task, Transfer transfer) = 0;
  // Records a use that moves no bytes, such as a local hit in the engine. Loads and dumps record
  // their own uses.
  virtual void Touch(const Usage& usage) = 0;
  virtual Health CheckHealth() = 0;
  // Returns the warnings for the operator that belong to no task. Each is returned once.
  virtual std::vector<std::string> TakeNotices() = 0;
  // Returns the counters of this stage and of the stages behind it.
  virtual CountersByStage ListCounters() = 0;
};

// The additional interface of a stage that keeps blocks in this process's memory. Thread-safe.
class MemoryTier {
 public:
  struct Change {
    Address address;
    bool entered;
  };

  virtual ~MemoryTier() = default;

  // Loads blocks into the tier, and not into the engine. The transfer has no slots, and its memory
  // only gives the blocks' shape.
  virtual void Prefetch(std::shared_ptr<Task> task, Transfer transfer) = 0;
  virtual void Clear() = 0;
  // Returns, in order, the chunks that have entered or left the tier since the last call. The first
  // call reports every chunk in the tier as entered, and starts the recording.
  virtual std::vector<Change> TakeChanges() = 0;
};

}  // namespace ucm
