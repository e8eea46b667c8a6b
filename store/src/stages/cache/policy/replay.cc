#include "stages/cache/policy/replay.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>
#include <unordered_map>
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

// Returns the blocks of the chain's leading whole chunks that are cached, and of the longest tail
// after those. A chunk has the id of its last block.
size_t LeadingHits(const std::vector<uint64_t>& chain, size_t chunk_blocks, const auto& cached) {
  size_t whole = 0;
  while (chain.size() - whole >= chunk_blocks && cached.contains(chain[whole + chunk_blocks - 1])) {
    whole += chunk_blocks;
  }
  size_t end = whole + std::min(chunk_blocks - 1, chain.size() - whole);
  while (end > whole && !cached.contains(chain[end - 1])) --end;
  return end;
}

// Returns the chunks that hold the chain's blocks from `first` to `end`.
Usage ChunksOf(const std::vector<uint64_t>& chain, size_t first, size_t end, size_t chunk_blocks,
               Use use) {
  Usage usage{{}, {}, use};
  for (size_t at = first - first % chunk_blocks; first < end; at = first) {
    first = at + std::min(chunk_blocks, end - at);
    usage.hashes.push_back(HashOf(chain[first - 1]));
    usage.extents.push_back({at, first - at});
  }
  return usage;
}

}  // namespace

size_t Replay(const Trace& trace, size_t capacity, CachePolicy& policy, size_t chunk_blocks,
              const Progress& progress) {
  const CachePolicy::IsEvictable always = [](const Address&) { return true; };
  std::unordered_map<uint64_t, size_t> cached;  // The blocks of each chunk.
  size_t cached_blocks = 0, hits = 0;
  Use use;
  for (const auto& chain : trace) {
    Report(progress, &chain - trace.data());
    use.time_ns += kRequestGapNs;
    const size_t found = LeadingHits(chain, chunk_blocks, cached);
    hits += found;
    // The policy sees what an engine would send: first the load of the hit, and then the save of
    // the rest.
    for (const auto& [first, end] : {std::pair(size_t{0}, found), std::pair(found, chain.size())}) {
      const Usage usage = ChunksOf(chain, first, end, chunk_blocks, use);
      policy.Observe(usage);
      for (size_t i = 0; i < usage.hashes.size(); ++i) {
        const auto [chunk, is_new] =
            cached.try_emplace(IdOf(usage.AddressOf(i)), usage.extents[i].blocks);
        if (is_new) cached_blocks += chunk->second;
        policy.InsertOrTouch(usage.AddressOf(i), usage.UseOf(i), chunk->second);
      }
    }
    while (cached_blocks > capacity) {
      const Address victim = policy.ChooseVictim(always).value();
      policy.Remove(victim);
      cached_blocks -= cached.extract(IdOf(victim)).mapped();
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
    hits += LeadingHits(chain, 1, cached);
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
