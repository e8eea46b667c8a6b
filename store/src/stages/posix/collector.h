// Keeps the total of a store's block files near its capacity, with no help from other processes.
//
// Hashes spread blocks evenly over the fan-out directories, so a few of those show both the total
// and the time before which blocks do not fit. Removing everything before that time gives the
// same result however many collectors do it at once, which is why they need no lock.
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

  // Collects whenever enough has been written, until Stop().
  void Run();
  // Removes expired blocks every so often, until Stop(). It needs a thread of its own.
  void RunExpiry();
  void Stop();

  // Holds a writer back while this process is too far ahead of its collector, for as long as the
  // write is `wanted`. Returns whether it may go on.
  bool Admit(size_t bytes, const std::function<bool()>& wanted);

 private:
  struct File {
    int64_t time_ns;
    std::string name;  // breaks ties alike in every process
    size_t size;

    auto operator<=>(const File&) const = default;
  };
  // The directories that have each fan-out name, over all roots and namespaces.
  using FanOutDirectories = std::map<std::string, std::vector<std::string>>;

  void Collect();
  void Expire();
  FanOutDirectories ListFanOutDirectories();
  std::vector<File> BlocksIn(const std::string& directory, const std::string& prefix);
  std::vector<std::string> List(const std::string& directory);
  bool Remove(const std::string& path);
  void Credit(size_t bytes);

  const PosixOptions& options_;
  FileSystem& files_;
  Recency& recency_;
  HealthMonitor& health_;
  Counters& counters_;
  std::mt19937 random_{std::random_device()()};

  std::mutex mutex_;
  std::condition_variable changed_, stop_;
  std::atomic<bool> stopped_ = false;
  std::atomic<double> allowance_ = 0;  // the share of the capacity by which we may be ahead
  size_t unsurveyed_ = 0;              // admitted since the last survey began
  size_t ahead_ = 0;                   // admitted, and neither found to fit nor made up for
};

}  // namespace ucm
