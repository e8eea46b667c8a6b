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
class Visits {
 public:
  struct Visit;
  struct Block;
  using Entry = std::pair<const Address, Block>;
  using Chain = std::multimap<size_t, Entry*>;  // by depth
  using Id = std::pair<int64_t, uint32_t>;      // the use's time, and the cache group

  struct Block {
    Visit* visit = nullptr;
    Chain::iterator place;
    Kind kind = 0;
    bool read_ahead = false;  // it is here only because it was prefetched
  };
  struct Visit {
    Id id;
    Tick tick;
    size_t slot;
    Chain chain{};

    const Entry& tail() const { return *chain.rbegin()->second; }
  };

  // Adds the block if it is new, or else moves it.
  Block& Put(const Address& address, Use use, Tick now);
  void Erase(const Address& address);

  const Block* Find(const Address& address) const;
  const Visit* Find(const Id& id) const;
  size_t blocks() const { return blocks_.size(); }
  const std::list<Visit>& oldest_first() const { return visits_; }
  const std::vector<Visit*>& in_any_order() const { return slots_; }

 private:
  struct IdHash {
    size_t operator()(const Id& id) const noexcept { return size_t(id.first) + id.second; }
  };

  void Unlink(const Block& block);

  std::unordered_map<Address, Block, AddressHash> blocks_;
  std::list<Visit> visits_;
  std::unordered_map<Id, std::list<Visit>::iterator, IdHash> by_id_;
  std::vector<Visit*> slots_;
};

}  // namespace ucm
