#include "stages/cache/policy/replay.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace ucm {
namespace {

// Requests are this far apart in time, so that Use::EvictionTime() never sorts a deep block among
// an earlier request's blocks.
constexpr int64_t kRequestGapNs = int64_t{1} << 32;

Hash HashOf(uint64_t id) {
  Hash hash{};
  std::memcpy(hash.data(), &id, sizeof id);
  return hash;
}

uint64_t IdOf(const Address& address) {
  uint64_t id;
  std::memcpy(&id, address.hash.data(), sizeof id);
  return id;
}

void Report(const Progress& progress, size_t requests) {
  if (progress && requests % 1024 == 0) progress(requests);
}

size_t LeadingHits(const std::vector<uint64_t>& chain, const auto& cached) {
  return std::ranges::find_if(chain, [&](uint64_t id) { return !cached.contains(id); }) -
         chain.begin();
}

}  // namespace

size_t Replay(const Trace& trace, size_t capacity, CachePolicy& policy, const Progress& progress) {
  const CachePolicy::IsEvictable always = [](const Address&) { return true; };
  std::unordered_set<uint64_t> cached;
  std::vector<Hash> hashes;
  size_t hits = 0;
  Use use;
  for (const auto& chain : trace) {
    Report(progress, &chain - trace.data());
    use.time_ns += kRequestGapNs;
    const size_t found = LeadingHits(chain, cached);
    hits += found;
    hashes.resize(chain.size());
    std::ranges::transform(chain, hashes.begin(), HashOf);
    // The policy sees what an engine would send: first the load of the hit, and then the save of
    // the rest.
    for (const auto& [first, end] : {std::pair(size_t{0}, found), std::pair(found, chain.size())}) {
      policy.Observe({}, std::span(hashes).subspan(first, end - first), use.Of(first));
      for (size_t i = first; i < end; ++i) policy.InsertOrTouch({hashes[i], {}}, use.Of(i));
    }
    cached.insert(chain.begin(), chain.end());
    while (cached.size() > capacity) {
      const Address victim = policy.ChooseVictim(always).value();
      policy.Remove(victim);
      cached.erase(IdOf(victim));
    }
  }
  return hits;
}

size_t ReplayOptimal(const Trace& trace, size_t capacity, const Progress& progress) {
  // For every block use, from the last to the first, the index of the request that next uses the
  // block.
  std::vector<size_t> next_uses;
  std::unordered_map<uint64_t, size_t> upcoming;
  for (size_t request = trace.size(); request-- > 0;) {
    const auto& chain = trace[request];
    for (size_t depth = chain.size(); depth-- > 0;) {
      size_t& next = upcoming.try_emplace(chain[depth], trace.size()).first->second;
      next_uses.push_back(std::exchange(next, request));
    }
  }

  // Sorted by next use, then depth, then block id.
  using Order = std::set<std::tuple<size_t, size_t, uint64_t>>;
  Order order;
  std::unordered_map<uint64_t, Order::iterator> cached;
  size_t hits = 0;
  for (const auto& chain : trace) {
    Report(progress, &chain - trace.data());
    hits += LeadingHits(chain, cached);
    for (size_t depth = 0; depth < chain.size(); ++depth, next_uses.pop_back()) {
      const auto [entry, is_new] = cached.try_emplace(chain[depth]);
      if (!is_new) order.erase(entry->second);
      entry->second = order.emplace(next_uses.back(), depth, chain[depth]).first;
    }
    while (cached.size() > capacity) {
      cached.erase(std::get<2>(order.extract(std::prev(order.end())).value()));
    }
  }
  return hits;
}

}  // namespace ucm
