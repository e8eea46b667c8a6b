// The most recent block uses, whether or not the blocks are still cached. The history does not
// depend on evictions, so the policy also learns about the blocks that it has evicted.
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
    // The block's uses, plus the earlier turns of the conversation that it extended.
    uint8_t count;
    bool reused;
  };
  struct Reuse {
    size_t index;  // The index in `hashes`.
    bool lru_hit;
  };

  explicit UseHistory(ReuseModel& model) : model_(model) {}

  // Records a use of consecutive blocks, and updates the model. Returns the blocks that had been
  // used before.
  std::vector<Reuse> Add(const Partition& partition, std::span<const Hash> hashes, Use use);
  // Keeps only the latest `length` uses, and limits the simulated LRU cache to `capacity` blocks.
  void Trim(Tick length, size_t capacity);

  const Record* Find(const Address& address) const;
  Tick now() const { return first_ + static_cast<Tick>(samples_.size()); }
  size_t blocks() const { return records_.size(); }

 private:
  // The point at which a request's chain leaves the known blocks. It is remembered because the
  // request's load and saves arrive in separate calls.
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
  // These two queues are indexed by tick, starting at `first_`.
  std::deque<Sample> samples_;
  std::deque<uint64_t> keys_;
  Tick first_ = 0;
  // The simulated LRU cache holds the blocks whose latest use is at this tick or later.
  Tick lru_from_ = 0;
  size_t lru_blocks_ = 0;
  std::array<Fork, 1024> forks_{};
};

}  // namespace ucm
