// The lease file, which elects one collector and carries its report.
//
// The lease only saves work: nothing breaks if two processes believe that they hold it. So it needs
// no lock, and no clocks that agree. The file is rewritten in place and opened anew for each read,
// which is the one case in which NFS promises a reader the latest content.
#pragma once

#include <optional>

#include "stages/posix/capacity/report.h"
#include "stages/posix/capacity/shared_directory.h"

namespace ucm::capacity {

// Not thread-safe.
class Lease {
 public:
  Lease(const SharedDirectory& directory, Clock::duration timeout);

  // Reads the file, and returns whether it has a report that differs from the last one read or
  // written. The first report never counts, because it may be of any age.
  bool Read();
  // Returns whether the last Read() found the file absent, given up or stale.
  bool IsFree() const { return is_free_; }
  // Returns 0 or a negated errno, which is -EEXIST if another process has just created the file.
  int Write(const Report& report);

  // The last sound report that was read or written.
  const std::optional<Report>& report() const { return report_; }

 private:
  const SharedDirectory& directory_;
  const Clock::duration timeout_;
  std::optional<Report> report_;
  std::optional<Clock::time_point> unchanged_since_;
  bool is_absent_ = false;
  bool is_free_ = false;
};

}  // namespace ucm::capacity
