#include "stages/cache/block_index.h"

#include <algorithm>
#include <utility>

namespace ucm {

void BlockIndex::Observe(const Usage& usage) {
  std::lock_guard lock(mutex_);
  Expire();
  policy_->Observe(usage);
}

BlockIndex::Buffer BlockIndex::Allocate(size_t size, const std::function<bool()>& wanted) {
  while (wanted()) {
    if (Buffer buffer = pool_.TryAcquireScattered(size, Clock::duration::zero())) return buffer;
    if (EvictOne()) continue;
    // Nothing signals when a block stops being in use and becomes evictable, so this wait is short.
    if (Buffer buffer = pool_.TryAcquireScattered(size, std::chrono::milliseconds(1)))
      return buffer;
  }
  return nullptr;
}

void BlockIndex::Insert(const Address& address, const Memory& shape, Buffer bytes, Use use) {
  std::lock_guard lock(mutex_);
  const auto [entry, is_new] = entries_.try_emplace(address, Entry{bytes, shape.shape()});
  if (is_new) {
    entry->second.position = oldest_first_.insert(oldest_first_.end(), &entry->first);
    counters_.used_bytes += bytes->size;
    if (changes_) changes_->push_back({address, true});
  }
  RecordUse(*entry, use);
}

BlockIndex::Buffer BlockIndex::Find(const Address& address, const Memory& shape, Use use) {
  std::lock_guard lock(mutex_);
  Expire();
  const auto entry = entries_.find(address);
  if (entry == entries_.end() || entry->second.shape != shape.shape() ||
      entry->second.bytes->size < shape.block_size()) {
    return nullptr;
  }
  RecordUse(*entry, use);
  return entry->second.bytes;
}

void BlockIndex::Touch(const Address& address, Use use) {
  std::lock_guard lock(mutex_);
  if (const auto entry = entries_.find(address); entry != entries_.end()) RecordUse(*entry, use);
}

void BlockIndex::MarkWriteFailed(const Address& address, std::shared_ptr<Memory> source) {
  std::lock_guard lock(mutex_);
  const auto entry = entries_.find(address);
  if (entry != entries_.end() && entry->second.shape == source->shape()) {
    entry->second.failed_write_source = std::move(source);
  }
}

std::pair<BlockIndex::Buffer, std::shared_ptr<Memory>> BlockIndex::TakeFailedWrite(
    const Address& address) {
  std::lock_guard lock(mutex_);
  const auto entry = entries_.find(address);
  if (entry == entries_.end() || !entry->second.failed_write_source) return {};
  return {entry->second.bytes, std::exchange(entry->second.failed_write_source, nullptr)};
}

std::vector<bool> BlockIndex::Contains(const Query& query) {
  std::vector<bool> found(query.hashes.size());
  std::lock_guard lock(mutex_);
  Expire();
  for (size_t i = 0; i < found.size(); ++i) {
    found[i] = std::ranges::all_of(query.partitions, [&](const Partition& partition) {
      return entries_.contains({query.hashes[i], partition});
    });
  }
  return found;
}

void BlockIndex::Clear() {
  std::lock_guard lock(mutex_);
  while (!entries_.empty()) Erase(entries_.begin());
}

void BlockIndex::DropExpired() {
  if (max_age_ == Clock::duration::zero()) return;
  std::lock_guard lock(mutex_);
  Expire();
}

std::vector<MemoryTier::Change> BlockIndex::TakeChanges() {
  std::lock_guard lock(mutex_);
  Expire();
  if (!changes_) {
    changes_.emplace();
    for (const auto& entry : entries_) changes_->push_back({entry.first, true});
  }
  return std::exchange(*changes_, {});
}

// A block is evictable only if the index holds the last reference to its buffer. Evicting a block
// that is being copied or written would free nothing.
bool BlockIndex::EvictOne() {
  std::lock_guard lock(mutex_);
  const auto victim = policy_->ChooseVictim(
      [this](const Address& address) { return entries_.at(address).bytes.use_count() == 1; });
  if (victim) Erase(entries_.find(*victim));
  return victim.has_value();
}

void BlockIndex::Expire() {
  if (max_age_ == Clock::duration::zero()) return;
  for (const auto limit = Clock::now() - max_age_; !oldest_first_.empty();) {
    const auto oldest = entries_.find(*oldest_first_.front());
    if (oldest->second.last_used >= limit) return;
    Erase(oldest);
  }
}

void BlockIndex::RecordUse(Entries::value_type& entry, Use use) {
  policy_->InsertOrTouch(entry.first, use, 1);
  entry.second.last_used = Clock::now();
  oldest_first_.splice(oldest_first_.end(), oldest_first_, entry.second.position);
}

void BlockIndex::Erase(Entries::iterator entry) {
  if (changes_) changes_->push_back({entry->first, false});
  policy_->Remove(entry->first);
  oldest_first_.erase(entry->second.position);
  counters_.used_bytes -= entry->second.bytes->size;
  entries_.erase(entry);
}

}  // namespace ucm
