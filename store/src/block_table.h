// The blocks that are in host memory, and the order in which they leave.
#pragma once

#include <mutex>
#include <optional>
#include <set>
#include <unordered_map>

#include "buffer_pool.h"
#include "ucm/stage.h"

namespace ucm {

// Thread-safe. Must outlive its buffers.
class BlockTable {
 public:
  using Buffer = BufferPool::Buffer;

  BlockTable(size_t capacity, Counters& counters) : pool_(capacity), counters_(counters) {
    counters.capacity_bytes = capacity;
  }

  void Prepare(const Memory& memory) { pool_.Prepare(memory.block_size(), memory.device()); }

  // Room for a block, made by evicting others. Waits while all are busy, for as long as `wanted`.
  Buffer Allocate(size_t size, const std::function<bool()>& wanted);
  // The bytes must not change afterwards.
  void Insert(const Address& address, const Memory& shape, Buffer bytes, Use use);
  // Records the use. Null if the block is not here in that shape.
  Buffer Find(const Address& address, const Memory& shape, Use use);
  void Touch(const Address& address, Use use);
  // Notes that the next stage did not take the block, which came from `source`.
  void MarkUnwritten(const Address& address, std::shared_ptr<Memory> source);
  // The block and its source if it is so marked, which it then no longer is.
  std::pair<Buffer, std::shared_ptr<Memory>> TakeUnwritten(const Address& address);
  // For each of the query's blocks, whether it is here.
  std::vector<bool> Contains(const Query& query);
  void Clear();
  std::vector<MemoryTier::Change> TakeChanges();

 private:
  struct Entry {
    Buffer bytes;
    uint32_t shape;
    int64_t rank;
    std::shared_ptr<Memory> unwritten{};
  };
  using Entries = std::unordered_map<Address, Entry, AddressHash>;

  bool EvictOne();
  void Rerank(Entries::value_type& entry, Use use);
  void Erase(Entries::iterator entry);

  BufferPool pool_;
  Counters& counters_;
  std::mutex mutex_;
  Entries entries_;
  std::set<std::pair<int64_t, Entries::value_type*>> order_;
  std::optional<std::vector<MemoryTier::Change>> changes_;
};

}  // namespace ucm
