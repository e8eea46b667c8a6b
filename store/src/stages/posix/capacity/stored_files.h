// The collector's file operations: it lists, measures and removes the stored files of both formats,
// on many threads, because on a network mount each operation is a round trip.
//
// A file with a name that is not ours is neither counted nor removed.
#pragma once

#include <atomic>
#include <bitset>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/thread_pool.h"
#include "stages/health_monitor.h"
#include "stages/posix/capacity/ledger.h"
#include "ucm/counters.h"
#include "ucm/file_system.h"

namespace ucm::capacity {

// One thread may use this at a time, but any thread may call Abort() and IsStuck().
class StoredFiles {
 public:
  StoredFiles(const std::vector<std::string>& roots, FileSystem& files, HealthMonitor& health,
              Counters& counters);

  // Finds the namespaces and their fan-out directories, which the methods below then use.
  void FindDirectories();
  size_t DirectoriesIn(size_t fan) const;

  // Returns the chunks in these fans, and removes abandoned temporary files. With
  // `expire_before_ns`, it also removes every file that was last used before that time.
  std::vector<FanSurvey> Survey(std::span<const size_t> fans,
                                std::optional<int64_t> expire_before_ns = {});
  // Counts the files in the fan, from its listings alone.
  PerFormat CountFiles(size_t fan);
  // Removes the candidates' files, but for the chunks that are now later than the last candidate.
  // REQUIRES: the oldest candidate is the first.
  std::vector<Eviction> Evict(const std::vector<Candidate>& candidates);

  // Makes the running call and all later ones return early, with results that must be ignored.
  void Abort() { is_aborted_ = true; }
  // Returns whether a call has been waiting this long for one file operation.
  bool IsStuck(Clock::duration time) const;

 private:
  struct Namespace {
    uint32_t root;
    std::string_view top;
    NamespaceId id;
    std::bitset<kFans> fans{};
  };
  using Namespaces = std::map<std::string, Namespace>;  // By path.

  std::vector<Candidate> ListChunks(const Namespaces::value_type& ns, size_t fan,
                                    bool joins_shards);
  bool Measure(Candidate& candidate, std::optional<int64_t> expire_before_ns);
  Eviction EvictOne(const Candidate& candidate, int64_t cutoff_ns);
  std::string PathOf(const Candidate& candidate, int bit) const;
  std::vector<std::string> List(const std::string& directory);
  int Stat(const std::string& path, FileInfo& info);
  int Remove(const std::string& path);
  // Calls `job` for each index below `count`, in parallel, and waits for all of them.
  void ForEach(size_t count, const std::function<void(size_t)>& job);

  const std::vector<std::string>& roots_;
  FileSystem& files_;
  HealthMonitor& health_;
  Counters& counters_;
  Namespaces namespaces_;
  std::atomic<bool> is_aborted_ = false;
  // When a job last ended, or the maximum while none is running.
  std::atomic<Clock::time_point> progress_at_ = Clock::time_point::max();
  ThreadPool pool_;
};

}  // namespace ucm::capacity
