// The two kinds of lookup. Stages answer a Query, and Store composes the answer to a PrefixQuery
// from several of those.
#pragma once

#include <memory>
#include <vector>

#include "ucm/address.h"
#include "ucm/counters.h"
#include "ucm/task.h"

namespace ucm {

// Learns which stages a lookup reached, and which of them found what. Thread-safe.
class LookupObserver {
 public:
  virtual ~LookupObserver() = default;

  virtual void Reached(const std::shared_ptr<Counters>& stage) = 0;
  virtual void Found(const Counters& stage, size_t hash) = 0;
};

// Asks which of the hashes are present in every one of the partitions. Its task has an outcome for
// each hash.
struct Query {
  // The partitions that a stage has to check. It may check more. The sample for `hashes[i]` is the
  // partition at `(rotation + i) % partitions.size()`.
  enum class Scope { kAll, kSample, kAllButSample };

  std::vector<Partition> partitions;
  std::vector<Hash> hashes;
  // If set, only the leading hits matter, so a stage may report every hash after a miss as missing.
  bool prefix = false;
  // If set, another host may just have stored the chunks, so a stage does not trust a "not found"
  // that this host has cached.
  bool fresh = false;
  // The blocks of the chunk that each hash names. If this is empty, each chunk is one block.
  std::vector<Extent> extents{};
  Scope scope = Scope::kAll;
  size_t rotation = 0;
  // If set, the observer does the counting, and CountAsked() and CountHit() only inform it.
  std::shared_ptr<LookupObserver> observer{};

  size_t BlocksOf(size_t hash) const { return extents.empty() ? 1 : extents[hash].blocks; }
  // A stage calls this when it gets the query, to count the hashes that are still pending.
  void CountAsked(const std::shared_ptr<Counters>& stage, Task& task) const;
  // A stage calls this before it settles the hash at this index as present.
  void CountHit(Counters& stage, size_t hash) const;
};

// Asks how many leading blocks of a chain are stored: as whole chunks, and then as one tail.
struct PrefixQuery {
  std::vector<Partition> partitions;
  // `hashes[i]` is the name of a chunk that ends with the block at position `first + i`.
  std::vector<Hash> hashes;
  size_t chunk_blocks = 1;
  size_t first = 0;
  // If neither of these is set, most chunks are looked for in one partition only.
  bool exact = true;
  bool fresh = false;
};

}  // namespace ucm
