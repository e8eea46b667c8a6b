#include "stages/cache/policy/cached_chains.h"

namespace ucm {

Visits::Block& Visits::Put(const Address& address, Use use, Tick now) {
  Entry& entry = *blocks_.try_emplace(address).first;
  Block& block = entry.second;
  if (block.visit) Unlink(block);
  const auto [visit, is_new] = by_id_.try_emplace({use.time_ns, address.partition.group});
  if (is_new) {
    visit->second = visits_.insert(visits_.end(), {visit->first, now, slots_.size()});
    slots_.push_back(&*visit->second);
  }
  block.visit = &*visit->second;
  // Blocks come in order of depth, or nearly, so this takes constant time.
  block.place = block.visit->chain.emplace_hint(block.visit->chain.end(), use.depth, &entry);
  return block;
}

void Visits::Erase(const Address& address) { Unlink(blocks_.extract(address).mapped()); }

const Visits::Block* Visits::Find(const Address& address) const {
  const auto entry = blocks_.find(address);
  return entry == blocks_.end() ? nullptr : &entry->second;
}

const Visits::Visit* Visits::Find(const Id& id) const {
  const auto entry = by_id_.find(id);
  return entry == by_id_.end() ? nullptr : &*entry->second;
}

void Visits::Unlink(const Block& block) {
  Visit& visit = *block.visit;
  visit.chain.erase(block.place);
  if (!visit.chain.empty()) return;
  slots_.back()->slot = visit.slot;
  slots_[visit.slot] = slots_.back();
  slots_.pop_back();
  visits_.erase(by_id_.extract(visit.id).mapped());
}

}  // namespace ucm
