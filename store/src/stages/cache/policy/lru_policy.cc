// The LRU eviction policy, which orders chunks by Use::EvictionTime().
#include <set>
#include <unordered_map>

#include "ucm/cache_policy.h"

namespace ucm {
namespace {

class LruPolicy final : public CachePolicy {
 public:
  void Observe(const Usage&) override {}

  void InsertOrTouch(const Address& address, Use use, size_t) override {
    const auto [entry, is_new] = positions_.try_emplace(address);
    if (is_new) {
      entry->second = order_.emplace(use.EvictionTime(), &entry->first).first;
    } else if (use.EvictionTime() > entry->second->first) {
      auto node = order_.extract(entry->second);
      node.value().first = use.EvictionTime();
      entry->second = order_.insert(std::move(node)).position;
    }
  }

  void Remove(const Address& address) override {
    const auto entry = positions_.find(address);
    order_.erase(entry->second);
    positions_.erase(entry);
  }

  std::optional<Address> ChooseVictim(const IsEvictable& is_evictable) override {
    for (const auto& [time, address] : order_) {
      if (is_evictable(*address)) return *address;
    }
    return std::nullopt;
  }

 private:
  using Order = std::set<std::pair<int64_t, const Address*>>;

  Order order_;
  std::unordered_map<Address, Order::iterator, AddressHash> positions_;
};

}  // namespace

std::unique_ptr<CachePolicy> NewLruPolicy() { return std::make_unique<LruPolicy>(); }

}  // namespace ucm
