// The eviction policy of the memory tier. docs/policy.md explains the policies.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "ucm/stage.h"

namespace ucm {

// Not thread-safe: the Cache stage calls its policy under one mutex.
class CachePolicy {
 public:
  using IsEvictable = std::function<bool(const Address&)>;

  virtual ~CachePolicy() = default;

  // Reports that a request uses these consecutive chunks of a chain, whether or not they are in the
  // tier. The call precedes InsertOrTouch() for each chunk, so a chunk that is inserted without it
  // was prefetched.
  virtual void Observe(const Usage& usage) = 0;
  // Reports that the chunk has entered the tier, or that it is used while there. The tier holds
  // this many blocks of it.
  virtual void InsertOrTouch(const Address& address, Use use, size_t blocks) = 0;
  // Reports that the chunk has left the tier. REQUIRES: the chunk was inserted.
  virtual void Remove(const Address& address) = 0;
  // Returns the chunk to evict next, without removing it. The result is empty only if no chunk in
  // the tier is evictable.
  virtual std::optional<Address> ChooseVictim(const IsEvictable& is_evictable) = 0;
};

class PolicyState;

// Evicts the least recently used chunk first, and among the chunks of one use the deepest.
std::unique_ptr<CachePolicy> NewLruPolicy();
// Starts as LRU, and departs from LRU where the reuse that it observes justifies that. The policy
// restores and publishes what it has learned through `policy_state`, which may be null.
std::unique_ptr<CachePolicy> NewLearnedPolicy(std::shared_ptr<PolicyState> policy_state);

}  // namespace ucm
