#include "stages/cache/block_index.h"

#include <algorithm>
#include <utility>

namespace ucm {

bool BlockIndex::Entry::Serves(const Chunk& chunk) const {
  return shape == chunk.memory().shape() && extent.Contains(chunk.extent()) &&
         bytes->size >= extent.blocks * chunk.memory().block_size();
}

// The pool learns the largest chunk first, so that it maps only one arena. It learns the smallest
// so that a short chunk takes no more room than it needs.
void BlockIndex::Prepare(const Memory& memory) {
  pool_.Prepare(memory.chunk_size(), memory.device());
  pool_.Prepare(memory.block_size(), memory.device());
}

void BlockIndex::Observe(const Usage& usage) {
  std::lock_guard lock(mutex_);
  Expire();
  policy_->Observe(usage);
}

BlockIndex::Buffer BlockIndex::Allocate(size_t size, const std::function<bool()>& wanted) {
  while (wanted()) {
    if (Buffer buffer = pool_.TryAcquireScattered(size, Clock::duration::zero())) return buffer;
    if (EvictOne()) continue;
    // Nothing signals when a chunk stops being in use and becomes evictable, so this wait is short.
    if (Buffer buffer = pool_.TryAcquireScattered(size, std::chrono::milliseconds(1)))
      return buffer;
  }
  return nullptr;
}

void BlockIndex::Insert(const Chunk& chunk, Buffer bytes) {
  std::lock_guard lock(mutex_);
  const auto [found, is_new] = entries_.try_emplace(chunk.address());
  Entry& entry = found->second;
  if (is_new) {
    entry.position = oldest_first_.insert(oldest_first_.end(), &found->first);
    if (changes_) changes_->push_back({found->first, true});
  }
  if (is_new || !entry.extent.Contains(chunk.extent())) {
    counters_.used_bytes += bytes->size - (is_new ? 0 : entry.bytes->size);
    entry.bytes = std::move(bytes);
    entry.extent = chunk.extent();
    entry.shape = chunk.memory().shape();
    entry.failed_write_source = nullptr;
  }
  RecordUse(*found, chunk.use());
}

BlockIndex::Held BlockIndex::Find(const Chunk& chunk) {
  std::lock_guard lock(mutex_);
  Expire();
  const auto entry = entries_.find(chunk.address());
  if (entry == entries_.end() || !entry->second.Serves(chunk)) return {};
  RecordUse(*entry, chunk.use());
  return entry->second;
}

void BlockIndex::Touch(const Address& address, Use use) {
  std::lock_guard lock(mutex_);
  if (const auto entry = entries_.find(address); entry != entries_.end()) RecordUse(*entry, use);
}

void BlockIndex::MarkWriteFailed(const Chunk& chunk) {
  std::lock_guard lock(mutex_);
  const auto entry = entries_.find(chunk.address());
  if (entry != entries_.end() && entry->second.Serves(chunk)) {
    entry->second.failed_write_source = chunk.transfer().memory;
  }
}

std::pair<BlockIndex::Held, std::shared_ptr<Memory>> BlockIndex::TakeFailedWrite(
    const Address& address) {
  std::lock_guard lock(mutex_);
  const auto entry = entries_.find(address);
  if (entry == entries_.end() || !entry->second.failed_write_source) return {};
  return {entry->second, std::exchange(entry->second.failed_write_source, nullptr)};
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

// A chunk is evictable only if the index holds the last reference to its buffer. Evicting a chunk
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
  policy_->InsertOrTouch(entry.first, use, entry.second.extent.blocks);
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
