// The cached blocks, grouped by the use that last had them. A block is no good without those
// before it, so only a visit's deepest block is ever a candidate for eviction.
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
  using BlocksByDepth = std::multimap<size_t, Entry*>;  // by depth
  using Id = std::pair<int64_t, uint32_t>;              // the use's time, and the cache group

  struct Block {
    Chain* chain = nullptr;
    BlocksByDepth::iterator position;
    Kind kind = 0;
    bool prefetched = false;  // it is here only because it was prefetched
  };
  struct Chain {
    Id id;
    Tick tick;
    size_t slot;
    BlocksByDepth blocks{};

    const Entry& tail() const { return *blocks.rbegin()->second; }
  };

  // Adds the block if it is new, or else moves it.
  Block& Put(const Address& address, Use use, Tick now);
  void Erase(const Address& address);

  const Block* Find(const Address& address) const;
  const Chain* Find(const Id& id) const;
  size_t block_count() const { return blocks_.size(); }
  const std::list<Chain>& oldest_first() const { return chains_; }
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
