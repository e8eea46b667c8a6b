// What every tier of the store implements.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ucm/address.h"
#include "ucm/memory.h"
#include "ucm/task.h"

namespace ucm {

// A block counts as present when it is present in every one of the partitions.
struct Query {
  std::vector<Partition> partitions;
  std::vector<Hash> hashes;
  // Only the leading run of hits matters, so blocks after a miss may be reported as missing.
  bool prefix = false;
};

// Block `hashes[i]` moves to or from `slots[i]`.
struct Transfer {
  Partition partition;
  std::vector<Hash> hashes;
  std::shared_ptr<Memory> memory;
  std::vector<size_t> slots;
  PartRange parts{};               // a dump takes them all
  std::shared_ptr<Fence> after{};  // if set, no copy starts before it
};

struct Health {
  enum class State {
    kOk,
    kFailing,  // storage answers, but with errors
    kStalled,  // storage does not answer; new work is dropped until it does
  };

  State state = State::kOk;
  std::string detail;
};

// Every method is thread-safe and returns without waiting on storage. A stage reports each
// block's outcome to the task, which is what callers wait on.
class Stage {
 public:
  virtual ~Stage() = default;

  // Sets up buffers for this memory's blocks, which can be slow and can throw. It precedes every
  // transfer, and is cheap once it has been done.
  virtual void Prepare(const Memory& memory) = 0;
  virtual void Lookup(std::shared_ptr<Task> task, Query query) = 0;
  virtual void Load(std::shared_ptr<Task> task, Transfer transfer) = 0;
  virtual void Dump(std::shared_ptr<Task> task, Transfer transfer) = 0;
  virtual Health CheckHealth() = 0;
  // Warnings for the operator that belong to no task. Each is returned once.
  virtual std::vector<std::string> TakeNotices() = 0;
};

}  // namespace ucm
