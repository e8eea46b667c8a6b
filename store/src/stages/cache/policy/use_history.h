// The latest block uses, whether or not their blocks are still cached. What it sees does not
// depend on what is evicted, so a policy learns about the blocks that it gave up too.
#pragma once

#include <deque>
#include <span>
#include <unordered_map>
#include <vector>

#include "stages/cache/policy/reuse_model.h"
#include "ucm/stage.h"

namespace ucm {

// Not thread-safe.
class UseHistory {
 public:
  // A block's latest use.
  struct Record {
    Tick tick;
    int64_t time_ns;
    Kind kind;
    uint8_t count;  // its uses, and the earlier turns of the chain that it extended
    bool reused;
  };
  struct Reuse {
    size_t index;  // in the run
    bool lru_hit;
  };

  explicit UseHistory(ReuseModel& model) : model_(model) {}

  // Records a run, and tells the model. Returns the blocks that earlier uses had too.
  std::vector<Reuse> Add(const Partition& partition, std::span<const Hash> hashes, Use use);
  // Keeps the latest `length` uses, and has the LRU cache that it follows hold `capacity` blocks.
  void Trim(Tick length, size_t capacity);

  const Record* Find(const Address& address) const;
  Tick now() const { return first_ + static_cast<Tick>(samples_.size()); }
  size_t blocks() const { return records_.size(); }

 private:
  // Where a use's chain left the blocks that were known. Its runs come in separate calls.
  struct Fork {
    uint64_t use = 0;
    size_t depth = 0;
    uint8_t count = 1;
  };

  Fork& ForkOf(const Partition& partition, Use use);
  void Retire(const Record& record);
  void Age(Tick since);

  ReuseModel& model_;
  std::unordered_map<uint64_t, Record> records_;
  // These two are by tick, from `first_`.
  std::deque<Sample> samples_;
  std::deque<uint64_t> keys_;
  Tick first_ = 0;
  // LRU would hold the blocks whose latest use is no earlier than this tick.
  Tick lru_from_ = 0;
  size_t lru_blocks_ = 0;
  std::array<Fork, 1024> forks_{};
};

}  // namespace ucm
