#include "stages/cache/policy/cached_chains.h"

#include <utility>

namespace ucm {

CachedChains::Chunk& CachedChains::Put(const Address& address, Use use, Tick now) {
  Entry& entry = *chunks_.try_emplace(address).first;
  if (entry.second.chain) Unlink(entry.second);
  Link(entry, ChainOf({use.time_ns, address.partition.group}, now, chains_.end()), use.depth);
  return entry.second;
}

void CachedChains::Resize(const Address& address, size_t blocks) {
  block_count_ += blocks - std::exchange(chunks_.at(address).blocks, blocks);
}

void CachedChains::SetAside(const Address& tail, Kind kind) {
  const auto entry = chunks_.find(tail);
  if (entry == chunks_.end()) return;
  Chunk& chunk = entry->second;
  chunk.kind = kind;
  const Id id = chunk.chain->id;
  if (id.aside) return;
  Chain& aside = ChainOf({id.time_ns, id.group, true}, chunk.chain->tick, by_id_.at(id));
  const size_t depth = chunk.position->first;
  Unlink(chunk);
  Link(*entry, aside, depth);
}

void CachedChains::Erase(const Address& address) {
  Resize(address, 0);
  Unlink(chunks_.extract(address).mapped());
}

const CachedChains::Chunk* CachedChains::Find(const Address& address) const {
  const auto entry = chunks_.find(address);
  return entry == chunks_.end() ? nullptr : &entry->second;
}

const CachedChains::Chain* CachedChains::Find(const Id& id) const {
  const auto entry = by_id_.find(id);
  return entry == by_id_.end() ? nullptr : &*entry->second;
}

CachedChains::Chain& CachedChains::ChainOf(const Id& id, Tick tick,
                                           std::list<Chain>::iterator place) {
  const auto [chain, is_new] = by_id_.try_emplace(id);
  if (is_new) {
    chain->second = chains_.insert(place, {id, tick, slots_.size()});
    slots_.push_back(&*chain->second);
  }
  return *chain->second;
}

void CachedChains::Link(Entry& entry, Chain& chain, size_t depth) {
  entry.second.chain = &chain;
  // Chunks arrive nearly in order of depth, so with the hint this insertion takes constant time.
  entry.second.position = chain.chunks.emplace_hint(chain.chunks.end(), depth, &entry);
}

void CachedChains::Unlink(const Chunk& chunk) {
  Chain& chain = *chunk.chain;
  chain.chunks.erase(chunk.position);
  if (!chain.chunks.empty()) return;
  slots_.back()->slot = chain.slot;
  slots_[chain.slot] = slots_.back();
  slots_.pop_back();
  chains_.erase(by_id_.extract(chain.id).mapped());
}

}  // namespace ucm
