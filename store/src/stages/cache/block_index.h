// The index of the blocks in the memory tier, with their buffers, eviction and expiry.
#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "stages/buffer_pool.h"
#include "ucm/cache_stage.h"

namespace ucm {

// Thread-safe. The index must outlive the buffers that it returns.
class BlockIndex {
 public:
  // A block may be scattered over several gaps. If it needed a single gap, a large block would keep
  // evicting small ones until enough neighbours happened to be gone.
  using Buffer = BufferPool::ScatteredBuffer;

  BlockIndex(const CacheOptions& options, std::unique_ptr<CachePolicy> policy, Counters& counters)
      : pool_(options.capacity_bytes),
        max_age_(options.max_age),
        counters_(counters),
        policy_(std::move(policy)) {
    counters.capacity_bytes = options.capacity_bytes;
  }

  void Prepare(const Memory& memory) { pool_.Prepare(memory.block_size(), memory.device()); }

  // Reports a request's use to the policy. Call it before the methods below for the blocks of that
  // use.
  void Observe(const Usage& usage);
  // Returns a buffer for one block, and evicts other blocks to make room. While every block is in
  // use it waits, and returns null once `wanted` is false.
  Buffer Allocate(size_t size, const std::function<bool()>& wanted);
  // The bytes must not change after this call. If the block is already here, only its use is
  // recorded.
  void Insert(const Address& address, const Memory& shape, Buffer bytes, Use use);
  // Returns the block's bytes and records the use. Returns null if the block is absent or has
  // another shape.
  Buffer Find(const Address& address, const Memory& shape, Use use);
  void Touch(const Address& address, Use use);
  // Marks a block that the next stage failed to store. `source` is the memory that the block came
  // from.
  void MarkWriteFailed(const Address& address, std::shared_ptr<Memory> source);
  // If the block has that mark, clears it and returns the block's bytes and source. Otherwise both
  // are null.
  std::pair<Buffer, std::shared_ptr<Memory>> TakeFailedWrite(const Address& address);
  // Returns, for each block of the query, whether it is here in every partition.
  std::vector<bool> Contains(const Query& query);
  void Clear();
  // Removes the blocks that are older than `max_age`. Observe(), Find(), Contains() and
  // TakeChanges() do so too.
  void DropExpired();
  std::vector<MemoryTier::Change> TakeChanges();

 private:
  struct Entry {
    Buffer bytes;
    uint32_t shape;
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
