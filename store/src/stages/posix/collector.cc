#include "stages/posix/collector.h"

#include <algorithm>

#include "format/names.h"

namespace ucm {
namespace {

// These five constants are shares of the capacity.
constexpr double kSurveyEvery = 0.004;
constexpr double kMinAllowance = 0.005;
constexpr double kOverrun = 0.03;
constexpr double kCollectAbove = 0.99;
constexpr double kCollectDownTo = 0.96;
// A process may write 1/16 of the free room that its last survey found, so that 16 processes
// together do not overfill the store.
constexpr double kWriters = 16;
// A sample of this size estimates the total to within about 1%. The shards of a block lie in one
// directory, and count as one block.
constexpr size_t kSampleBlocks = 8192;
// A survey can miss the writes that were admitted but not finished. So one more survey follows,
// after this much time for them to land.
constexpr std::chrono::seconds kLandingTime{1};
// An expired block is already a miss, so a sweep only frees space, and sweeps can be rare.
constexpr int kSweepsPerAge = 4;
constexpr Clock::duration kShortestPause = std::chrono::seconds(1);
constexpr Clock::duration kFirstSweepBy = std::chrono::minutes(1);

}  // namespace

void Collector::Run() {
  const auto due = [this] {
    return stopped_ || double(unsurveyed_) > std::min(kSurveyEvery, allowance_.load()) *
                                                 double(options_.capacity_bytes);
  };
  std::unique_lock lock(mutex_);
  for (bool is_quiet = true; !stopped_;) {
    if (is_quiet) changed_.wait(lock, due);
    is_quiet = !changed_.wait_for(lock, kLandingTime, due);
    if (stopped_) return;
    unsurveyed_ = 0;
    lock.unlock();
    try {
      Collect();
    } catch (const std::bad_alloc&) {
      health_.Notice("collect", "there was not enough memory to enforce posix_capacity_gb");
    }
    lock.lock();
    ahead_ = std::min(ahead_, unsurveyed_);
    changed_.notify_all();
  }
}

void Collector::RunExpiry() {
  const Clock::duration pause = std::max(options_.max_age / kSweepsPerAge, kShortestPause);
  std::unique_lock lock(mutex_);
  for (auto wait = std::min(pause, kFirstSweepBy);
       !stop_.wait_for(lock, wait, [this] { return stopped_.load(); }); wait = pause) {
    lock.unlock();
    try {
      Expire();
    } catch (const std::bad_alloc&) {
      health_.Notice("expire", "there was not enough memory to remove expired blocks");
    }
    lock.lock();
  }
}

void Collector::Stop() {
  std::lock_guard lock(mutex_);
  stopped_ = true;
  stop_.notify_all();
  changed_.notify_all();
}

bool Collector::Admit(size_t bytes, const std::function<bool()>& wanted) {
  if (options_.capacity_bytes == 0) return true;
  std::unique_lock lock(mutex_);
  while (double(ahead_) > allowance_ * double(options_.capacity_bytes)) {
    if (!wanted()) return false;
    changed_.wait_for(lock, kRecheck);
  }
  ahead_ += bytes;
  unsurveyed_ += bytes;
  changed_.notify_all();
  return true;
}

void Collector::Collect() {
  const FanOutDirectories fan_outs = ListFanOutDirectories();
  std::vector<const FanOutDirectories::value_type*> shuffled;
  for (const auto& hash_prefix : fan_outs) shuffled.push_back(&hash_prefix);
  std::ranges::shuffle(shuffled, random_);

  std::vector<File> sample;
  size_t sampled_fan_outs = 0, sampled_blocks = 0, sampled_bytes = 0;
  for (; sampled_fan_outs < fan_outs.size() && sampled_blocks < kSampleBlocks && !stopped_;
       ++sampled_fan_outs) {
    const auto& [hash_prefix, directories] = *shuffled[sampled_fan_outs];
    for (const std::string& directory : directories) {
      for (File& file : BlocksIn(directory, hash_prefix)) {
        sampled_blocks += file.name.ends_with(".0");
        sampled_bytes += file.size;
        sample.push_back(std::move(file));
      }
    }
  }
  const auto publish_total = [&] {
    counters_.used_bytes = sampled_bytes * fan_outs.size() / std::max<size_t>(sampled_fan_outs, 1);
  };
  publish_total();
  if (sample.empty()) return void(allowance_ = kMinAllowance);
  std::ranges::sort(sample);
  recency_.NoteOldest(sample.front().time_ns);
  const double capacity =
      double(options_.capacity_bytes) * double(sampled_fan_outs) / double(fan_outs.size());
  // A store that is far over its capacity has many writers, so each may write only one block for
  // each survey.
  const double room = 1 - double(sampled_bytes) / capacity;
  allowance_ = room < -kOverrun ? 0 : std::max(kMinAllowance, room / kWriters);
  if (double(sampled_bytes) <= kCollectAbove * capacity) return;

  auto last_evicted = sample.begin();
  while (double(sampled_bytes -= last_evicted->size) > kCollectDownTo * capacity) ++last_evicted;
  publish_total();
  for (const auto* entry : shuffled) {
    const auto& [hash_prefix, directories] = *entry;
    if (stopped_) return;
    for (const std::string& directory : directories) {
      for (const File& file : BlocksIn(directory, hash_prefix)) {
        if (file <= *last_evicted && Remove(directory + "/" + file.name)) Credit(file.size);
      }
    }
  }
}

void Collector::Expire() {
  for (const auto& [hash_prefix, directories] : ListFanOutDirectories()) {
    for (const std::string& directory : directories) {
      if (stopped_) return;
      for (const File& file : BlocksIn(directory, hash_prefix)) {
        if (recency_.HasExpired(file.time_ns)) Remove(directory + "/" + file.name);
      }
    }
  }
}

Collector::FanOutDirectories Collector::ListFanOutDirectories() {
  FanOutDirectories fan_outs;
  for (const std::string& root : options_.roots) {
    const std::string top = root + "/" + std::string(names::kTopV1) + "/";
    for (const std::string& ns : List(top)) {
      if (!names::IsNamespace(ns)) continue;
      for (const std::string& hash_prefix : List(top + ns)) {
        if (names::IsHex(hash_prefix, names::kFanDigits))
          fan_outs[hash_prefix].push_back(top + ns + "/" + hash_prefix);
      }
    }
  }
  return fan_outs;
}

// Returns the block files in a fan-out directory, and deletes abandoned temporary files on the way.
// A file with any other name is not ours, and is left alone.
std::vector<Collector::File> Collector::BlocksIn(const std::string& directory,
                                                 const std::string& hash_prefix) {
  std::vector<File> blocks;
  for (std::string& name : List(directory)) {
    const bool is_block = names::IsBlock(name, hash_prefix);
    FileInfo info;
    if (!is_block && !names::IsTemporary(name)) continue;
    if (files_.Stat(directory + "/" + name, info) < 0 || !info.regular) continue;
    if (is_block) {
      blocks.push_back({info.changed_ns, std::move(name), info.size});
    } else if (WallTimeNs() - info.changed_ns > names::kAbandonedAfter.count()) {
      Remove(directory + "/" + name);
    }
  }
  return blocks;
}

std::vector<std::string> Collector::List(const std::string& directory) {
  std::vector<std::string> entries;
  const int result = files_.List(directory, entries);
  if (result < 0 && !IsGone(result) && result != kUnmounted) {
    health_.Notice("collector list", Failure("list", directory, result).error +
                                         "; what it holds is neither counted nor evicted");
  }
  return entries;
}

bool Collector::Remove(const std::string& path) {
  const int result = files_.Unlink(path);
  if (result < 0 && !IsGone(result)) {
    health_.Notice("collector unlink",
                   Failure("evict", path, result).error + "; the store may outgrow its limits");
  }
  return result == 0;
}

// Credits half of each evicted file to the writers. They can then continue during a long eviction
// pass, but more slowly than it frees space.
void Collector::Credit(size_t bytes) {
  std::lock_guard lock(mutex_);
  ahead_ -= std::min(ahead_, bytes / 2);
  changed_.notify_all();
}

}  // namespace ucm
