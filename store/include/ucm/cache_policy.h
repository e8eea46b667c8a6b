// Which block leaves the memory tier next. docs/policy.md explains the policies.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "ucm/stage.h"

namespace ucm {

// Not thread-safe.
class CachePolicy {
 public:
  using IsEvictable = std::function<bool(const Address&)>;

  virtual ~CachePolicy() = default;

  // A request uses a run of a chain's blocks, whether or not they are in the tier. This precedes
  // the Keep() of each, and a block that is kept without it was prefetched.
  virtual void Observe(const Partition& partition, std::span<const Hash> hashes, Use use) = 0;
  // The block has entered the tier, or is used there.
  virtual void InsertOrTouch(const Address& address, Use use) = 0;
  virtual void Remove(const Address& address) = 0;
  // The block to evict. There is one if any block is idle.
  virtual std::optional<Address> ChooseVictim(const IsEvictable& is_evictable) = 0;
};

class PolicyState;

// Evicts the oldest use first, and within a use the deepest block.
std::unique_ptr<CachePolicy> NewLruPolicy();
// Starts as LRU, and departs from it as the reuse that it observes gives it cause. What it learns
// passes through `lessons`, which may be null.
std::unique_ptr<CachePolicy> NewLearnedPolicy(std::shared_ptr<PolicyState> policy_state);

}  // namespace ucm
