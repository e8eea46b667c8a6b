// The index of the blocks in the memory tier, by chunk, with their buffers, eviction and expiry.
#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "stages/batch.h"
#include "stages/buffer_pool.h"
#include "ucm/cache_stage.h"

namespace ucm {

// Thread-safe. The index must outlive the buffers that it returns.
class BlockIndex {
 public:
  // A chunk may be scattered over several gaps. If it needed a single gap, a large chunk would keep
  // evicting small ones until enough neighbours happened to be gone.
  using Buffer = BufferPool::ScatteredBuffer;

  BlockIndex(const CacheOptions& options, std::unique_ptr<CachePolicy> policy, Counters& counters)
      : pool_(options.capacity_bytes),
        max_age_(options.max_age),
        counters_(counters),
        policy_(std::move(policy)) {
    counters.capacity_bytes = options.capacity_bytes;
  }

  // A chunk's bytes, which must not change once they are in the index, and the blocks that they
  // hold.
  struct Held {
    Buffer bytes{};
    Extent extent{};
  };

  void Prepare(const Memory& memory);

  // Reports a request's use to the policy. Call it before the methods below for the chunks of that
  // use.
  void Observe(const Usage& usage);
  // Returns a buffer for one chunk, and evicts other chunks to make room. While every chunk is in
  // use it waits, and returns null once `wanted` is false.
  Buffer Allocate(size_t size, const std::function<bool()>& wanted);
  // If the entry that is here already has these blocks, only its use is recorded. Otherwise it is
  // replaced.
  void Insert(const Chunk& chunk, Buffer bytes);
  // Returns the entry and records the use. Its bytes are null if it is absent, lacks some of the
  // chunk's blocks, or has another shape.
  Held Find(const Chunk& chunk);
  void Touch(const Address& address, Use use);
  // Marks a chunk that the next stage failed to store.
  void MarkWriteFailed(const Chunk& chunk);
  // If the entry has that mark, clears it and returns the entry with the memory that it came from.
  // Otherwise that memory is null.
  std::pair<Held, std::shared_ptr<Memory>> TakeFailedWrite(const Address& address);
  // Returns, for each chunk of the query, whether it is here in every partition.
  std::vector<bool> Contains(const Query& query);
  void Clear();
  // Removes the chunks that are older than `max_age`. Observe(), Find(), Contains() and
  // TakeChanges() do so too.
  void DropExpired();
  std::vector<MemoryTier::Change> TakeChanges();

 private:
  struct Entry : Held {
    bool Serves(const Chunk& chunk) const;

    uint32_t shape = 0;
    Clock::time_point last_used{};
    std::list<const Address*>::iterator position{};
    std::shared_ptr<Memory> failed_write_source{};
  };
  using Entries = std::unordered_map<Address, Entry, AddressHash>;

  bool EvictOne();
  // These three methods require mutex_.
  void Expire();
  void RecordUse(Entries::value_type& entry, Use use);
  void Erase(Entries::iterator entry);

  BufferPool pool_;
  const Clock::duration max_age_;
  Counters& counters_;
  std::mutex mutex_;

  // Guarded by mutex_:
  const std::unique_ptr<CachePolicy> policy_;
  Entries entries_;
  std::list<const Address*> oldest_first_;
  // Empty until the first call of TakeChanges().
  std::optional<std::vector<MemoryTier::Change>> changes_;
};

}  // namespace ucm
