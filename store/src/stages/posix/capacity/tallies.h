// Tallies, by which each process tells the collector its settings and how much it has written.
//
// A tally is an empty file whose name holds the figures. So one rename updates it, and one listing
// reads those of all processes. The figures are running totals, so a listing that misses a tally
// loses nothing.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "stages/posix/capacity/shared_directory.h"
#include "stages/posix/capacity/timing.h"

namespace ucm::capacity {

struct Tally {
  uint64_t id = 0;
  uint64_t counter = 0;
  // A process that ends sets both of these to 0.
  uint64_t capacity_bytes = 0;
  uint64_t max_age_ms = 0;
  uint64_t written_bytes = 0;
  uint64_t refusals = 0;  // The writes that failed for lack of space or of quota.

  bool operator==(const Tally&) const = default;
};

// This process's tally. Not thread-safe.
class TallyFile {
 public:
  explicit TallyFile(const SharedDirectory& directory) : directory_(directory) {}

  // Publishes the tally under the next counter. Returns 0 or a negated errno.
  int Publish(Tally tally);
  bool IsPublished(Tally tally) const;
  void Remove();

 private:
  const SharedDirectory& directory_;
  std::optional<Tally> published_;
};

// What the tallies of all processes say together.
struct Census {
  // The smallest and largest settings but 0, among the processes that are known to be running.
  uint64_t capacity_bytes = 0, largest_capacity_bytes = 0, max_age_ms = 0;
  uint64_t processes = 0, active_processes = 0;
  // What the other processes have written since the first census.
  uint64_t others_bytes = 0;
  // These two say what has happened since the last census.
  bool has_refusals = false, has_newcomers = false;
};

// The collector's view of the tallies. It removes those of dead processes. Not thread-safe.
class TallyReader {
 public:
  TallyReader(const SharedDirectory& directory, const Timing& timing)
      : directory_(directory), timing_(timing) {}

  // Lists the tallies. `own` takes the place of this process's file. Returns 0, or a negated errno
  // if the listing failed, and then the census has the figures that were known before.
  int TakeCensus(const Tally& own, Census& census);

 private:
  struct Process {
    Tally tally;
    std::string name;
    Clock::time_point moved_at;
    std::optional<Clock::time_point> wrote_at{};
    // A tally that was there before the first census may be that of a process that is long dead.
    bool is_running;
  };

  // Returns the bytes that the process has written since its last tally.
  uint64_t Note(const Tally& tally, const std::string& name, Census& census);

  const SharedDirectory& directory_;
  const Timing& timing_;
  std::map<uint64_t, Process> processes_;
  uint64_t others_bytes_ = 0, censuses_ = 0;
  bool has_listed_ = false;
};

}  // namespace ucm::capacity
