// The learned policy's index of the cached chunks, grouped into chains by the use that last touched
// them. A chunk is useless without the chunks before it, so only the deepest chunk of a chain is a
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
  struct Chunk;
  using Entry = std::pair<const Address, Chunk>;
  using ChunksByDepth = std::multimap<size_t, Entry*>;

  struct Id {
    int64_t time_ns;
    uint32_t group;
    bool aside = false;  // The chain has the use's superseded tails, which no other chunk needs.

    bool operator==(const Id&) const = default;
  };
  struct Chunk {
    Chain* chain = nullptr;
    ChunksByDepth::iterator position;
    size_t blocks = 0;
    Kind kind = 0;
    bool prefetched = false;  // Only a prefetch has brought the chunk here.
  };
  struct Chain {
    Id id;
    Tick tick;
    // The chain's index in in_any_order().
    size_t slot;
    ChunksByDepth chunks{};

    const Entry& deepest() const { return *chunks.rbegin()->second; }
  };

  // Adds the chunk to the chain of this use, and takes it out of its previous chain if it had one.
  Chunk& Put(const Address& address, Use use, Tick now);
  // REQUIRES: the chunk is here.
  void Resize(const Address& address, size_t blocks);
  // If the tail is here, gives it this kind, and moves it to a chain that LRU evicts just before
  // the rest of its use.
  void SetAside(const Address& tail, Kind kind);
  void Erase(const Address& address);

  const Chunk* Find(const Address& address) const;
  const Chain* Find(const Id& id) const;
  size_t block_count() const { return block_count_; }
  const std::list<Chain>& oldest_first() const { return chains_; }
  // The chains in a vector, for random sampling.
  const std::vector<Chain*>& in_any_order() const { return slots_; }

 private:
  struct IdHash {
    size_t operator()(const Id& id) const noexcept { return size_t(id.time_ns) + id.group; }
  };

  // Returns the chain with this id. A new one has this tick, and goes just before `place`.
  Chain& ChainOf(const Id& id, Tick tick, std::list<Chain>::iterator place);
  void Link(Entry& entry, Chain& chain, size_t depth);
  void Unlink(const Chunk& chunk);

  std::unordered_map<Address, Chunk, AddressHash> chunks_;
  size_t block_count_ = 0;
  std::list<Chain> chains_;
  std::unordered_map<Id, std::list<Chain>::iterator, IdHash> by_id_;
  std::vector<Chain*> slots_;
};

}  // namespace ucm
