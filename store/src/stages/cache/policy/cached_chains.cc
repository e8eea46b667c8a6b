#include "stages/cache/policy/cached_chains.h"

namespace ucm {

CachedChains::Block& CachedChains::Put(const Address& address, Use use, Tick now) {
  Entry& entry = *blocks_.try_emplace(address).first;
  Block& block = entry.second;
  if (block.chain) Unlink(block);
  const auto [chain, is_new] = by_id_.try_emplace({use.time_ns, address.partition.group});
  if (is_new) {
    chain->second = chains_.insert(chains_.end(), {chain->first, now, slots_.size()});
    slots_.push_back(&*chain->second);
  }
  block.chain = &*chain->second;
  // Blocks arrive nearly in order of depth, so with the hint this insertion takes constant time.
  block.position = block.chain->blocks.emplace_hint(block.chain->blocks.end(), use.depth, &entry);
  return block;
}

void CachedChains::Erase(const Address& address) { Unlink(blocks_.extract(address).mapped()); }

const CachedChains::Block* CachedChains::Find(const Address& address) const {
  const auto entry = blocks_.find(address);
  return entry == blocks_.end() ? nullptr : &entry->second;
}

const CachedChains::Chain* CachedChains::Find(const Id& id) const {
  const auto entry = by_id_.find(id);
  return entry == by_id_.end() ? nullptr : &*entry->second;
}

void CachedChains::Unlink(const Block& block) {
  Chain& chain = *block.chain;
  chain.blocks.erase(block.position);
  if (!chain.blocks.empty()) return;
  slots_.back()->slot = chain.slot;
  slots_[chain.slot] = slots_.back();
  slots_.pop_back();
  chains_.erase(by_id_.extract(chain.id).mapped());
}

}  // namespace ucm
