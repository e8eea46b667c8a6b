#include "stages/cache/policy/use_history.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace ucm {
namespace {

// The kind of a use that is no longer its chunk's latest.
constexpr Kind kRetired = UINT8_MAX;

constexpr size_t kTurnLevels = 4, kSizeLevels = 6, kCountLevels = 8;
static_assert(kTurnLevels * kSizeLevels + kCountLevels == kSavedKinds);

// Keys may collide, because a collision only adds noise to the statistics.
uint64_t RecordKeyOf(const Address& address) {
  uint64_t ns;
  std::memcpy(&ns, address.partition.ns.data(), sizeof ns);
  return AddressHash()(address) ^ ns;
}

// Returns ceil(log2(count)): 0 for 1, 1 for 2, 2 for 3 or 4, and so on.
size_t Doublings(size_t count) { return std::bit_width(count - 1); }

// A new chunk's kind depends on the turn of its conversation, and on how many blocks that turn
// adds, in powers of four.
Kind KindOfNew(size_t turn, size_t added) {
  const size_t size = std::min<size_t>((std::bit_width(added) - 1) / 2, kSizeLevels - 1);
  return static_cast<Kind>(std::min(Doublings(turn), kTurnLevels - 1) * kSizeLevels + size);
}

Kind KindOfReused(uint8_t count) {
  return static_cast<Kind>(kTurnLevels * kSizeLevels + Doublings(count) - 1);
}

// A tail that one request reused was probably a conversation's last turn, and one that several
// reused is the end of a popular prompt.
Kind KindOfSuperseded(uint8_t reuses) {
  return static_cast<Kind>(std::min(kSavedKinds + reuses, kKinds - 1));
}

// Blocks that are used together are usually reused together. If each block had full weight, a few
// long runs would dominate the table. If each run had equal weight, short runs would, although they
// hold few blocks. The square root lies between the two.
uint16_t WeightOfOneIn(size_t blocks) {
  return static_cast<uint16_t>(std::ceil(4096 / std::sqrt(double(blocks))));
}

}  // namespace

UseHistory::Effects UseHistory::Add(const Usage& usage) {
  const int64_t time_ns = usage.use.time_ns;
  const size_t end = usage.UseOf(usage.hashes.size() - 1).depth + 1;
  Request& request = RequestOf(usage);
  Effects effects;
  std::array<double, kKinds> reused{};
  std::array<size_t, kKinds> blocks_by_kind{};
  std::vector<std::pair<Entry, Record*>> run;
  for (size_t i = 0; i < usage.hashes.size(); ++i) {
    if (!usage.extents.empty()) {
      const auto tail = Extend(request, usage.hashes[i], usage.extents[i]);
      if (tail) effects.superseded.push_back({*tail, usage.partition});
    }
    const uint64_t key = RecordKeyOf(usage.AddressOf(i));
    auto blocks = static_cast<uint32_t>(usage.ExtentOf(i).blocks);
    const auto [known, is_new] = records_.try_emplace(key);
    Record& record = known->second;
    if (is_new) {
      record.count = request.count;
      record.kind = KindOfNew(record.count, end - std::min(request.fork_depth, end - 1));
    } else if (time_ns > record.time_ns) {
      effects.reuses.push_back({i, record.entry >= lru_from_});
      const Entry earlier = EntryAt(record.entry);
      // A load can ask for part of a chunk, but a tier keeps all of it.
      blocks = std::max(blocks, earlier.blocks);
      model_.CountReuse(earlier.sample(), BandOf(now_ - earlier.tick));
      reused[earlier.kind] += double(earlier.sample().weight);
      Retire(record);
      if (record.count < UINT8_MAX) ++record.count;
      record.kind = KindOfReused(record.count);
      // The first request to continue from a chunk is the conversation's next turn, and later ones
      // start new branches. A request's calls arrive in any order, so its deepest known chunk
      // decides.
      if (const size_t depth = usage.UseOf(i).depth; depth >= request.fork_depth) {
        request.count = record.reuses > 0 ? uint8_t{1} : record.count;
        request.fork_depth = depth + 1;
      }
      if (record.reuses < UINT8_MAX) ++record.reuses;
    } else {
      // This is another layer of the same load, or a request that a later one has overtaken.
      continue;
    }
    record.time_ns = time_ns;
    blocks_by_kind[record.kind] += blocks;
    run.emplace_back(Entry{key, 0, blocks, 0, record.kind}, &record);
  }
  for (double weight : reused) model_.CountRun(weight);

  // The deepest chunk gets the earliest ticks, because LRU evicts it first.
  for (auto each = run.rbegin(); each != run.rend(); ++each) {
    auto& [entry, record] = *each;
    entry.tick = now_ + entry.blocks / 2;
    entry.block_weight = WeightOfOneIn(blocks_by_kind[entry.kind]);
    record->entry = first_ + entries_.size();
    entries_.push_back(entry);
    model_.Enter(entry.sample(), 0, entry.tick);
    now_ += entry.blocks;
    lru_blocks_ += entry.blocks;
  }
  Age();
  std::erase_if(effects.superseded, [&](const Address& tail) { return !Supersede(tail, time_ns); });
  return effects;
}

void UseHistory::Trim(Tick length, size_t capacity) {
  for (; lru_blocks_ > capacity; ++lru_from_) {
    if (const Entry& entry = EntryAt(lru_from_); entry.kind != kRetired)
      lru_blocks_ -= entry.blocks;
  }
  while (!entries_.empty() && now_ - entries_.front().tick > length) {
    if (entries_.front().kind != kRetired) Retire(records_.extract(entries_.front().key).mapped());
    entries_.pop_front();
    lru_from_ = std::max(lru_from_, ++first_);
  }
}

const UseHistory::Record* UseHistory::Find(const Address& address) const {
  const auto entry = records_.find(RecordKeyOf(address));
  return entry == records_.end() ? nullptr : &entry->second;
}

// The requests are a fixed-size hash table. If a collision overwrites one, it just counts as a
// first turn.
UseHistory::Request& UseHistory::RequestOf(const Usage& usage) {
  const uint64_t id =
      (static_cast<uint64_t>(usage.use.time_ns) + usage.partition.group) * 0x9E3779B97F4A7C15;
  Request& request = requests_[(id >> 54) % requests_.size()];
  if (request.id != id) request = {id, usage.UseOf(0).depth + 1 - usage.ExtentOf(0).blocks};
  return request;
}

// Adds a chunk to the request. If it has blocks in common with the request's deepest chunk, this
// returns the one of the two that ends sooner.
std::optional<Hash> UseHistory::Extend(Request& request, const Hash& hash, Extent extent) {
  Hash shorter = hash;
  if (extent.end() > request.deepest_extent.end()) {
    std::swap(shorter, request.deepest);
    std::swap(extent, request.deepest_extent);
  }
  if (shorter == request.deepest || extent.end() <= request.deepest_extent.first) return {};
  return shorter;
}

// Returns false, and changes nothing, if the request at this time was not the tail's latest.
bool UseHistory::Supersede(const Address& tail, int64_t time_ns) {
  const auto known = records_.find(RecordKeyOf(tail));
  if (known == records_.end() || known->second.time_ns != time_ns) return false;
  Entry& entry = EntryAt(known->second.entry);
  const size_t band = BandOf(now_ - entry.tick);
  model_.Leave(entry.sample(), band, now_);
  entry.kind = known->second.kind = KindOfSuperseded(known->second.reuses);
  model_.Enter(entry.sample(), band, now_);
  return true;
}

void UseHistory::Retire(const Record& record) {
  Entry& entry = EntryAt(record.entry);
  model_.Leave(entry.sample(), BandOf(now_ - entry.tick), now_);
  entry.kind = kRetired;
  if (record.entry >= lru_from_) lru_blocks_ -= entry.blocks;
}

// Moves the chunks whose age has crossed into the next band.
void UseHistory::Age() {
  for (size_t band = 1; band < kBands; ++band) {
    size_t& number = too_young_from_[band] = std::max(too_young_from_[band], first_);
    for (auto entry = entries_.begin() + (number - first_);
         entry != entries_.end() && entry->tick + BandStart(band) <= now_; ++entry, ++number) {
      if (entry->kind == kRetired) continue;
      model_.Leave(entry->sample(), band - 1, entry->tick + BandStart(band));
      model_.Enter(entry->sample(), band, entry->tick + BandStart(band));
    }
  }
}

}  // namespace ucm
