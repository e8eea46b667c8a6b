// The most recent uses of chunks, whether or not the chunks are still cached. The history does not
// depend on evictions, so the policy also learns about the chunks that it has evicted.
#pragma once

#include <deque>
#include <optional>
#include <unordered_map>
#include <vector>

#include "stages/cache/policy/reuse_model.h"
#include "ucm/stage.h"

namespace ucm {

// A tail is superseded when a request that used it goes on to a longer chunk with the same blocks.
// Only a prompt that leaves that request's tokens before the longer chunk ends still needs it.
inline bool IsSuperseded(Kind kind) { return kind >= kSavedKinds; }

// Not thread-safe.
class UseHistory {
 public:
  // A chunk's latest use.
  struct Record {
    size_t entry;  // The number of uses before it.
    int64_t time_ns;
    Kind kind;
    // The chunk's uses, plus the earlier turns of the conversation that it extended.
    uint8_t count;
    uint8_t reuses;
  };
  struct Reuse {
    size_t index;  // The chunk's index in the usage.
    bool lru_hit;
  };
  struct Effects {
    std::vector<Reuse> reuses;        // The chunks that had been used before.
    std::vector<Address> superseded;  // These tails have a new kind.
  };

  explicit UseHistory(ReuseModel& model) : model_(model) {}

  // Records a use of consecutive chunks, and updates the model.
  Effects Add(const Usage& usage);
  // Keeps only the uses of the latest `length` ticks, and limits the simulated LRU cache to
  // `capacity` blocks.
  void Trim(Tick length, size_t capacity);

  const Record* Find(const Address& address) const;
  Tick now() const { return now_; }
  size_t chunks() const { return records_.size(); }

 private:
  // One use of a chunk. The clock has a tick for each of its blocks, and `tick` is the middle one.
  struct Entry {
    uint64_t key;
    Tick tick;
    uint32_t blocks;
    uint16_t block_weight;
    Kind kind;

    Sample sample() const { return {kind, int64_t{block_weight} * blocks}; }
  };
  // What is remembered of a request, because its load and its saves arrive in separate calls.
  struct Request {
    uint64_t id = 0;
    // The depth at which its chain leaves the known chunks, and the `count` of its new chunks.
    size_t fork_depth = 0;
    uint8_t count = 1;
    // Its chunk that ends furthest.
    Hash deepest{};
    Extent deepest_extent{0, 0};
  };

  Entry& EntryAt(size_t number) { return entries_[number - first_]; }
  Request& RequestOf(const Usage& usage);
  static std::optional<Hash> Extend(Request& request, const Hash& hash, Extent extent);
  bool Supersede(const Address& tail, int64_t time_ns);
  void Retire(const Record& record);
  void Age();

  ReuseModel& model_;
  std::unordered_map<uint64_t, Record> records_;
  std::deque<Entry> entries_;
  size_t first_ = 0;  // The number of the oldest entry.
  Tick now_ = 0;
  // For each band, the number of the oldest entry that is too young for it.
  std::array<size_t, kBands> too_young_from_{};
  // The simulated LRU cache holds the chunks whose latest use is this entry or a later one.
  size_t lru_from_ = 0;
  size_t lru_blocks_ = 0;
  std::array<Request, 1024> requests_{};
};

}  // namespace ucm
