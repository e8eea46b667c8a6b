#include "stages/posix/capacity/stored_files.h"

#include <algorithm>
#include <bit>
#include <condition_variable>
#include <tuple>

namespace ucm::capacity {
namespace {

// At 1 ms for each operation, this many threads make about 30,000 operations a second. A 70B model
// that saves 10,000 tokens a second displaces 5,000 files of format 1 a second.
constexpr size_t kThreads = 32;
constexpr size_t kJobsPerThread = 2;
constexpr uint32_t kShardsPerCandidate = 64;

std::string FanName(size_t fan) {
  const std::array bytes{static_cast<uint8_t>(fan >> 4), static_cast<uint8_t>(fan << 4)};
  return names::Hex(bytes).substr(0, names::kFanDigits);
}

// Returns whether `next` is a further shard of the candidate's chunk, and close enough for its
// bits.
bool IsShardOf(const Candidate& candidate, Address next) {
  const uint32_t first = candidate.address.partition.shard;
  const uint32_t distance = std::exchange(next.partition.shard, first) - first;
  return next == candidate.address && distance < kShardsPerCandidate;
}

}  // namespace

StoredFiles::StoredFiles(const std::vector<std::string>& roots, FileSystem& files,
                         HealthMonitor& health, Counters& counters)
    : roots_(roots),
      files_(files),
      health_(health),
      counters_(counters),
      pool_("ucm-collect", kThreads, kThreads) {}

void StoredFiles::FindDirectories() {
  Namespaces found;
  ForEach(1, [&](size_t) {
    for (uint32_t root = 0; root < roots_.size(); ++root) {
      for (const std::string_view top : names::kTops) {
        const std::string path = roots_[root] + "/" + std::string(top);
        for (const std::string& name : List(path)) {
          if (!names::IsNamespace(name)) continue;
          found.emplace(path + "/" + name, Namespace{root, top, names::FromHex<NamespaceId>(name)});
        }
      }
    }
  });
  // A namespace that has all its directories can gain none, so it is not listed again.
  std::vector<Namespaces::value_type*> incomplete;
  for (auto& entry : found) {
    const auto known = namespaces_.find(entry.first);
    if (known != namespaces_.end() && known->second.fans.all()) {
      entry.second.fans.set();
    } else {
      incomplete.push_back(&entry);
    }
  }
  ForEach(incomplete.size(), [&](size_t i) {
    auto& [path, ns] = *incomplete[i];
    for (const std::string& name : List(path)) {
      if (names::IsHex(name, names::kFanDigits)) ns.fans.set(std::stoul(name, nullptr, 16));
    }
  });
  namespaces_ = std::move(found);
}

size_t StoredFiles::DirectoriesIn(size_t fan) const {
  return std::ranges::count_if(namespaces_, [&](auto& ns) { return ns.second.fans[fan]; });
}

std::vector<FanSurvey> StoredFiles::Survey(std::span<const size_t> fans,
                                           std::optional<int64_t> expire_before_ns) {
  struct Listing {
    size_t survey;
    const Namespaces::value_type* ns;
    std::vector<Candidate> chunks{};
  };
  std::vector<FanSurvey> surveys;
  std::vector<Listing> listings;
  for (const size_t fan : fans) {
    for (const auto& ns : namespaces_) {
      if (ns.second.fans[fan]) listings.push_back({surveys.size(), &ns});
    }
    surveys.push_back({fan, {}});
  }
  // No expired shard may hide behind the time of another, so a sweep looks at every file.
  ForEach(listings.size(), [&](size_t i) {
    listings[i].chunks = ListChunks(*listings[i].ns, fans[listings[i].survey], !expire_before_ns);
  });
  std::vector<Candidate*> chunks;
  for (Listing& listing : listings) {
    for (Candidate& chunk : listing.chunks) chunks.push_back(&chunk);
  }
  ForEach(chunks.size(), [&](size_t i) {
    if (!Measure(*chunks[i], expire_before_ns)) chunks[i]->shards = 0;
  });
  for (const Listing& listing : listings) {
    std::ranges::copy_if(listing.chunks, std::back_inserter(surveys[listing.survey].candidates),
                         &Candidate::shards);
  }
  return surveys;
}

PerFormat StoredFiles::CountFiles(size_t fan) {
  PerFormat count{};
  ForEach(1, [&](size_t) {
    for (const auto& ns : namespaces_) {
      if (!ns.second.fans[fan]) continue;
      for (const Candidate& file : ListChunks(ns, fan, false)) ++count[file.format()];
    }
  });
  return count;
}

std::vector<Eviction> StoredFiles::Evict(const std::vector<Candidate>& candidates) {
  std::vector<Eviction> evictions;
  for (const Candidate& candidate : candidates) evictions.push_back({candidate});
  ForEach(candidates.size(),
          [&](size_t i) { evictions[i] = EvictOne(candidates[i], candidates.back().time_ns); });
  return evictions;
}

bool StoredFiles::IsStuck(Clock::duration time) const {
  return progress_at_.load() < Clock::now() - time;
}

// The candidates have no time or size yet.
std::vector<Candidate> StoredFiles::ListChunks(const Namespaces::value_type& ns, size_t fan,
                                               bool joins_shards) {
  const std::string prefix = FanName(fan), directory = ns.first + "/" + prefix;
  std::vector<Address> addresses;
  for (const std::string& name : List(directory)) {
    if (const auto address = names::ParseStored(ns.second.top, ns.second.id, name, prefix)) {
      addresses.push_back(*address);
    } else if (FileInfo info; names::IsTemporary(name) && Stat(directory + "/" + name, info) == 0 &&
                              info.changed_ns < WallTimeNs() - names::kAbandonedAfter.count()) {
      Remove(directory + "/" + name);
    }
  }
  std::ranges::sort(addresses, {}, [](const Address& a) {
    return std::tie(a.hash, a.partition.group, a.partition.owner, a.partition.shard);
  });
  std::vector<Candidate> chunks;
  for (const Address& address : addresses) {
    if (joins_shards && !chunks.empty() && IsShardOf(chunks.back(), address)) {
      Candidate& chunk = chunks.back();
      chunk.shards |= uint64_t{1} << (address.partition.shard - chunk.address.partition.shard);
    } else {
      chunks.push_back({0, address, 1, 0, ns.second.root});
    }
  }
  return chunks;
}

// Takes the time and size from one shard, and returns whether the chunk is still there. Shards can
// differ in size, so the hash picks the one, and over many chunks the sizes add up.
bool StoredFiles::Measure(Candidate& candidate, std::optional<int64_t> expire_before_ns) {
  uint64_t rest = candidate.shards;
  const int files = std::popcount(rest);
  for (int skip = candidate.address.hash.back() % files; skip > 0; --skip) rest &= rest - 1;
  const std::string path = PathOf(candidate, std::countr_zero(rest));
  FileInfo info;
  if (Stat(path, info) < 0) return false;
  if (expire_before_ns && info.changed_ns < *expire_before_ns && Remove(path) == 0) {
    ++counters_.expired_files;
    return false;
  }
  candidate.time_ns = info.changed_ns;
  candidate.bytes = info.size * files;
  return true;
}

// The time is read again, because the survey may be long past. The first shard that is still there
// decides for all, since a chunk that lacks a shard is of no use.
Eviction StoredFiles::EvictOne(const Candidate& candidate, int64_t cutoff_ns) {
  Eviction eviction{candidate};
  bool is_due = false;
  for (uint64_t rest = candidate.shards; rest != 0 && !is_aborted_; rest &= rest - 1) {
    const int bit = std::countr_zero(rest);
    const std::string path = PathOf(candidate, bit);
    int result = 0;
    if (FileInfo info; !is_due && (result = Stat(path, info)) == 0) {
      is_due = info.changed_ns <= cutoff_ns;
      if (!is_due) return {candidate, eviction.gone_shards, info.changed_ns};
    }
    if (is_due && (result = Remove(path)) == 0) {
      ++counters_.evicted_files;
      counters_.evicted_bytes += candidate.bytes / std::popcount(candidate.shards);
    }
    if (result == 0 || IsGone(result)) {
      eviction.gone_shards |= uint64_t{1} << bit;
    } else {
      eviction.has_failed = true;
    }
  }
  return eviction;
}

std::string StoredFiles::PathOf(const Candidate& candidate, int bit) const {
  Address address = candidate.address;
  address.partition.shard += bit;
  return names::BlockPath(roots_[candidate.root], address);
}

std::vector<std::string> StoredFiles::List(const std::string& directory) {
  std::vector<std::string> entries;
  const int result = files_.List(directory, entries);
  if (result < 0 && !IsGone(result) && result != kUnmounted) {
    health_.Notice("collector list", Failure("list", directory, result).error +
                                         "; what it holds is neither counted nor evicted");
  }
  return entries;
}

// Anything but a regular file is not ours, and counts as absent.
int StoredFiles::Stat(const std::string& path, FileInfo& info) {
  const int result = files_.Stat(path, info);
  if (result < 0 && !IsGone(result)) {
    health_.Notice("collector stat",
                   Failure("measure", path, result).error + "; it is neither counted nor evicted");
  }
  return result == 0 && !info.regular ? -ENOENT : result;
}

int StoredFiles::Remove(const std::string& path) {
  const int result = files_.Unlink(path);
  if (result < 0 && !IsGone(result) && result != kUnmounted) {
    health_.Notice("collector unlink", Failure("evict", path, result).error);
  }
  return result;
}

void StoredFiles::ForEach(size_t count, const std::function<void(size_t)>& job) {
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::condition_variable ended;
  size_t running = 1;
  std::exception_ptr error;
  const auto work = [&] {
    std::exception_ptr thrown;
    try {
      for (size_t i; (i = next++) < count && !is_aborted_; progress_at_ = Clock::now()) job(i);
    } catch (const std::bad_alloc&) {
      thrown = std::current_exception();
    }
    std::lock_guard lock(mutex);
    if (thrown) error = thrown;
    if (--running == 0) ended.notify_one();
  };
  progress_at_ = Clock::now();
  std::unique_lock lock(mutex);
  while (running < std::min(kThreads, count / kJobsPerThread) && pool_.Submit(std::ref(work))) {
    ++running;
  }
  lock.unlock();
  work();
  lock.lock();
  ended.wait(lock, [&] { return running == 0; });
  progress_at_ = Clock::time_point::max();
  if (error) std::rethrow_exception(error);
}

}  // namespace ucm::capacity
