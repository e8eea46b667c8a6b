// The learned policy's index of the cached blocks, grouped into chains by the use that last touched
// them. A block is useless without the blocks before it, so only the deepest block of a chain is a
// candidate for eviction.
#pragma once

#include <list>
#include <map>
#include <unordered_map>
#include <vector>

#include "stages/cache/policy/reuse_model.h"
#include "ucm/stage.h"

namespace ucm {

// Not thread-safe.
class CachedChains {
 public:
  struct Chain;
  struct Block;
  using Entry = std::pair<const Address, Block>;
  using BlocksByDepth = std::multimap<size_t, Entry*>;
  using Id = std::pair<int64_t, uint32_t>;  // The use's time, and the cache group.

  struct Block {
    Chain* chain = nullptr;
    BlocksByDepth::iterator position;
    Kind kind = 0;
    bool prefetched = false;  // Only a prefetch has brought the block here.
  };
  struct Chain {
    Id id;
    Tick tick;
    // The chain's index in in_any_order().
    size_t slot;
    BlocksByDepth blocks{};

    const Entry& tail() const { return *blocks.rbegin()->second; }
  };

  // Adds the block to the chain of this use, and takes it out of its previous chain if it had one.
  Block& Put(const Address& address, Use use, Tick now);
  void Erase(const Address& address);

  const Block* Find(const Address& address) const;
  const Chain* Find(const Id& id) const;
  size_t block_count() const { return blocks_.size(); }
  const std::list<Chain>& oldest_first() const { return chains_; }
  // The chains in a vector, for random sampling.
  const std::vector<Chain*>& in_any_order() const { return slots_; }

 private:
  struct IdHash {
    size_t operator()(const Id& id) const noexcept { return size_t(id.first) + id.second; }
  };

  void Unlink(const Block& block);

  std::unordered_map<Address, Block, AddressHash> blocks_;
  std::list<Chain> chains_;
  std::unordered_map<Id, std::list<Chain>::iterator, IdHash> by_id_;
  std::vector<Chain*> slots_;
};

}  // namespace ucm
