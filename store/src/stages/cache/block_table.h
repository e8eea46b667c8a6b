// The blocks that are in host memory, and when they leave.
#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "stages/buffer_pool.h"
#include "ucm/cache_stage.h"

namespace ucm {

// Thread-safe. Must outlive its buffers.
class BlockTable {
 public:
  // A block may lie in several gaps. If it needed one, a large block would go on evicting small
  // ones until enough neighbours happened to be gone.
  using Buffer = BufferPool::ScatteredBuffer;

  BlockTable(const CacheOptions& options, std::unique_ptr<CachePolicy> policy, Counters& counters)
      : pool_(options.capacity_bytes),
        max_age_(options.max_age),
        counters_(counters),
        policy_(std::move(policy)) {
    counters.capacity_bytes = options.capacity_bytes;
  }

  void Prepare(const Memory& memory) { pool_.Prepare(memory.block_size(), memory.device()); }

  // Tells the policy of a request's use, before the calls below for each of its blocks.
  void Observe(const Partition& partition, std::span<const Hash> hashes, Use use);
  // Room for a block, made by evicting others. Waits while all are busy, for as long as `wanted`.
  Buffer Allocate(size_t size, const std::function<bool()>& wanted);
  // The bytes must not change afterwards.
  void Insert(const Address& address, const Memory& shape, Buffer bytes, Use use);
  // Records the use. Null if the block is not here in that shape.
  Buffer Find(const Address& address, const Memory& shape, Use use);
  void Touch(const Address& address, Use use);
  // Notes that the next stage did not take the block, which came from `source`.
  void MarkWriteFailed(const Address& address, std::shared_ptr<Memory> source);
  // The block and its source if it is so marked, which it then no longer is.
  std::pair<Buffer, std::shared_ptr<Memory>> TakeFailedWrite(const Address& address);
  // For each of the query's blocks, whether it is here.
  std::vector<bool> Contains(const Query& query);
  void Clear();
  // Drops the blocks that are past their age, as the calls that would find them also do.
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
  void Expire();
  void RecordUse(Entries::value_type& entry, Use use);
  void Erase(Entries::iterator entry);

  BufferPool pool_;
  const Clock::duration max_age_;
  Counters& counters_;
  std::mutex mutex_;
  const std::unique_ptr<CachePolicy> policy_;
  Entries entries_;
  std::list<const Address*> oldest_first_;
  std::optional<std::vector<MemoryTier::Change>> changes_;
};

}  // namespace ucm
