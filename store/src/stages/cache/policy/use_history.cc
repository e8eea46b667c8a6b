#include "stages/cache/policy/use_history.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace ucm {
namespace {

// The kind of a use that is no longer its block's latest.
constexpr Kind kSuperseded = UINT8_MAX;

constexpr size_t kTurnLevels = 4, kSizeLevels = 6, kCountLevels = 8;
static_assert(kTurnLevels * kSizeLevels + kCountLevels == kKinds);

// Keys may collide, because a collision only adds noise to the statistics.
uint64_t RecordKeyOf(const Address& address) {
  uint64_t ns;
  std::memcpy(&ns, address.partition.ns.data(), sizeof ns);
  return AddressHash()(address) ^ ns;
}

// Returns ceil(log2(count)): 0 for 1, 1 for 2, 2 for 3 or 4, and so on.
size_t Doublings(size_t count) { return std::bit_width(count - 1); }

// A new block's kind depends on the turn of its conversation, and on how many blocks that turn
// adds, in powers of four.
Kind KindOfNew(size_t turn, size_t added) {
  const size_t size = std::min<size_t>((std::bit_width(added) - 1) / 2, kSizeLevels - 1);
  return static_cast<Kind>(std::min(Doublings(turn), kTurnLevels - 1) * kSizeLevels + size);
}

Kind KindOfReused(uint8_t count) {
  return static_cast<Kind>(kTurnLevels * kSizeLevels + Doublings(count) - 1);
}

// Blocks that are used together are usually reused together. If each block had full weight, a few
// long runs would dominate the table. If each run had equal weight, short runs would, although they
// hold few blocks. The square root lies between the two.
uint16_t WeightOfOneIn(size_t blocks) {
  return static_cast<uint16_t>(std::ceil(4096 / std::sqrt(double(blocks))));
}

}  // namespace

std::vector<UseHistory::Reuse> UseHistory::Add(const Partition& partition,
                                               std::span<const Hash> hashes, Use use) {
  const Tick start = now();
  const size_t end = use.depth + hashes.size();
  Fork& fork = ForkOf(partition, use);
  std::vector<Reuse> reuses;
  std::array<double, kKinds> reused{};
  std::array<size_t, kKinds> blocks{};
  std::vector<std::pair<uint64_t, Record*>> run;
  for (size_t i = 0; i < hashes.size(); ++i) {
    const uint64_t key = RecordKeyOf({hashes[i], partition});
    const auto [entry, is_new] = records_.try_emplace(key);
    Record& record = entry->second;
    if (is_new) {
      record.count = fork.count;
      record.kind = KindOfNew(record.count, end - std::min(fork.depth, end - 1));
    } else if (use.time_ns > record.time_ns) {
      reuses.push_back({i, record.tick >= lru_from_});
      const Sample earlier = samples_[record.tick - first_];
      model_.CountReuse(earlier, BandOf(start - record.tick));
      reused[earlier.kind] += earlier.weight;
      Retire(record);
      if (record.count < UINT8_MAX) ++record.count;
      record.kind = KindOfReused(record.count);
      // The first request to continue from a block is the conversation's next turn, and later ones
      // start new branches. A request's calls arrive in any order, so its deepest known block
      // decides.
      if (use.depth + i >= fork.depth) {
        fork.count = record.reused ? uint8_t{1} : record.count;
        fork.depth = use.depth + i + 1;
      }
      record.reused = true;
    } else {
      // This is another layer of the same load, or a request that a later one has overtaken.
      continue;
    }
    record.time_ns = use.time_ns;
    ++blocks[record.kind];
    run.emplace_back(key, &record);
  }
  for (double weight : reused) model_.CountRun(weight);

  // The deepest block gets the earliest tick, because LRU evicts it first.
  for (auto each = run.rbegin(); each != run.rend(); ++each) {
    const auto [key, record] = *each;
    record->tick = now();
    samples_.push_back({record->kind, WeightOfOneIn(blocks[record->kind])});
    model_.Enter(samples_.back(), 0, record->tick);
    keys_.push_back(key);
  }
  lru_blocks_ += run.size();
  Age(start);
  return reuses;
}

void UseHistory::Trim(Tick length, size_t capacity) {
  for (; lru_blocks_ > capacity; ++lru_from_) {
    lru_blocks_ -= samples_[lru_from_ - first_].kind != kSuperseded;
  }
  while (now() - first_ > length) {
    if (samples_.front().kind != kSuperseded) Retire(records_.extract(keys_.front()).mapped());
    samples_.pop_front();
    keys_.pop_front();
    lru_from_ = std::max(lru_from_, ++first_);
  }
}

const UseHistory::Record* UseHistory::Find(const Address& address) const {
  const auto entry = records_.find(RecordKeyOf(address));
  return entry == records_.end() ? nullptr : &entry->second;
}

// The forks are a fixed-size hash table. If a collision overwrites a use's fork, that use just
// counts as a first turn.
UseHistory::Fork& UseHistory::ForkOf(const Partition& partition, Use use) {
  const uint64_t id = (static_cast<uint64_t>(use.time_ns) + partition.group) * 0x9E3779B97F4A7C15;
  Fork& fork = forks_[(id >> 54) % forks_.size()];
  if (fork.use != id) fork = {id, use.depth};
  return fork;
}

void UseHistory::Retire(const Record& record) {
  Sample& sample = samples_[record.tick - first_];
  model_.Leave(sample, BandOf(now() - record.tick), now());
  sample.kind = kSuperseded;
  lru_blocks_ -= record.tick >= lru_from_;
}

// Moves the blocks whose age has crossed into the next band since the tick `since`.
void UseHistory::Age(Tick since) {
  const Tick until = now();
  for (size_t band = 1; band < kBands && BandStart(band) <= until - first_; ++band) {
    const Tick age = BandStart(band);
    Tick tick = std::max(first_, since - age + 1);
    for (auto sample = samples_.begin() + (tick - first_); tick <= until - age; ++tick, ++sample) {
      if (sample->kind == kSuperseded) continue;
      model_.Leave(*sample, band - 1, tick + age);
      model_.Enter(*sample, band, tick + age);
    }
  }
}

}  // namespace ucm
