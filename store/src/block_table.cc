#include "block_table.h"

#include <algorithm>
#include <utility>

namespace ucm {

BlockTable::Buffer BlockTable::Allocate(size_t size, const std::function<bool()>& wanted) {
  while (wanted()) {
    if (Buffer buffer = pool_.TryAcquire(size, Clock::duration::zero())) return buffer;
    if (EvictOne()) continue;
    // A busy block becomes evictable without telling anyone, so the wait is short.
    if (Buffer buffer = pool_.TryAcquire(size, std::chrono::milliseconds(1))) return buffer;
  }
  return nullptr;
}

void BlockTable::Insert(const Address& address, const Memory& shape, Buffer bytes, Use use) {
  std::lock_guard lock(mutex_);
  const auto [entry, is_new] =
      entries_.try_emplace(address, Entry{bytes, shape.shape(), use.Rank()});
  if (!is_new) return Rerank(*entry, use);
  order_.emplace(use.Rank(), &*entry);
  counters_.used_bytes += bytes->size();
  if (changes_) changes_->push_back({address, true});
}

BlockTable::Buffer BlockTable::Find(const Address& address, const Memory& shape, Use use) {
  std::lock_guard lock(mutex_);
  const auto entry = entries_.find(address);
  if (entry == entries_.end() || entry->second.shape != shape.shape() ||
      entry->second.bytes->size() < shape.block_size()) {
    return nullptr;
  }
  Rerank(*entry, use);
  return entry->second.bytes;
}

void BlockTable::Touch(const Address& address, Use use) {
  std::lock_guard lock(mutex_);
  if (const auto entry = entries_.find(address); entry != entries_.end()) Rerank(*entry, use);
}

void BlockTable::MarkUnwritten(const Address& address, std::shared_ptr<Memory> source) {
  std::lock_guard lock(mutex_);
  const auto entry = entries_.find(address);
  if (entry != entries_.end() && entry->second.shape == source->shape()) {
    entry->second.unwritten = std::move(source);
  }
}

std::pair<BlockTable::Buffer, std::shared_ptr<Memory>> BlockTable::TakeUnwritten(
    const Address& address) {
  std::lock_guard lock(mutex_);
  const auto entry = entries_.find(address);
  if (entry == entries_.end() || !entry->second.unwritten) return {};
  return {entry->second.bytes, std::exchange(entry->second.unwritten, nullptr)};
}

std::vector<bool> BlockTable::Contains(const Query& query) {
  std::vector<bool> found(query.hashes.size());
  std::lock_guard lock(mutex_);
  for (size_t i = 0; i < found.size(); ++i) {
    found[i] = std::ranges::all_of(query.partitions, [&](const Partition& partition) {
      return entries_.contains({query.hashes[i], partition});
    });
  }
  return found;
}

void BlockTable::Clear() {
  std::lock_guard lock(mutex_);
  while (!entries_.empty()) Erase(entries_.begin());
}

std::vector<MemoryTier::Change> BlockTable::TakeChanges() {
  std::lock_guard lock(mutex_);
  if (!changes_) {
    changes_.emplace();
    for (const auto& entry : entries_) changes_->push_back({entry.first, true});
  }
  return std::exchange(*changes_, {});
}

// Evicting a block that is being copied or written would free nothing.
bool BlockTable::EvictOne() {
  std::lock_guard lock(mutex_);
  const auto idle = std::ranges::find_if(
      order_, [](const auto& ranked) { return ranked.second->second.bytes.use_count() == 1; });
  if (idle == order_.end()) return false;
  Erase(entries_.find(idle->second->first));
  return true;
}

void BlockTable::Rerank(Entries::value_type& entry, Use use) {
  if (use.Rank() <= entry.second.rank) return;
  auto node = order_.extract({entry.second.rank, &entry});
  node.value().first = entry.second.rank = use.Rank();
  order_.insert(std::move(node));
}

void BlockTable::Erase(Entries::iterator entry) {
  if (changes_) changes_->push_back({entry->first, false});
  order_.erase({entry->second.rank, &*entry});
  counters_.used_bytes -= entry->second.bytes->size();
  entries_.erase(entry);
}

}  // namespace ucm
