// The garbage collector for block files. It keeps their total size near the capacity, and deletes
// expired files, without coordinating with other processes.
//
// Hashes spread blocks evenly over the fan-out directories. So a survey of a few directories
// estimates both the total size and the cut-off time before which blocks do not fit. Deleting
// everything before that time gives the same result however many collectors do it at once, which is
// why they need no lock.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <random>

#include "stages/health_monitor.h"
#include "stages/recency.h"
#include "ucm/posix_stage.h"

namespace ucm {

// Thread-safe.
class Collector {
 public:
  Collector(const PosixOptions& options, FileSystem& files, Recency& recency, HealthMonitor& health,
            Counters& counters)
      : options_(options), files_(files), recency_(recency), health_(health), counters_(counters) {
    counters.capacity_bytes = options.capacity_bytes;
  }

  // Surveys and evicts on the calling thread whenever enough has been written, until Stop().
  void Run();
  // Periodically deletes expired blocks on the calling thread, until Stop().
  void RunExpiry();
  void Stop();

  // Applies backpressure to a writer: it waits while this process has written too far ahead of its
  // collector. Returns true when the write may go ahead, or false once `wanted` is false.
  bool Admit(size_t bytes, const std::function<bool()>& wanted);

 private:
  struct File {
    int64_t time_ns;
    std::string name;  // Breaks ties in the same way in every process.
    size_t size;

    auto operator<=>(const File&) const = default;
  };
  // For each hash prefix, its fan-out directories in all roots and namespaces.
  using FanOutDirectories = std::map<std::string, std::vector<std::string>>;

  void Collect();
  void Expire();
  FanOutDirectories ListFanOutDirectories();
  std::vector<File> BlocksIn(const std::string& directory, const std::string& hash_prefix);
  std::vector<std::string> List(const std::string& directory);
  bool Remove(const std::string& path);
  void Credit(size_t bytes);

  const PosixOptions& options_;
  FileSystem& files_;
  Recency& recency_;
  HealthMonitor& health_;
  Counters& counters_;
  // Only the thread in Run() uses this.
  std::mt19937 random_{std::random_device()()};

  std::mutex mutex_;
  std::condition_variable changed_, stop_;
  std::atomic<bool> stopped_ = false;
  // The share of the capacity that `ahead_` may reach before writers wait.
  std::atomic<double> allowance_ = 0;

  // Guarded by mutex_:
  size_t unsurveyed_ = 0;  // The bytes admitted since the last survey began.
  // The admitted bytes that no survey has found room for, and that no eviction has made up for.
  size_t ahead_ = 0;
};

}  // namespace ucm
