#include "stages/posix/capacity/lease.h"

#include <fcntl.h>

#include <array>
#include <random>

namespace ucm::capacity {
namespace {

// This leaves room for the fields of later releases.
constexpr size_t kMaxReportBytes = 16384;
// A renewal takes about three times the operations of a read. On storage so slow that this matters,
// the timeout grows, or the processes would take the lease from each other for ever.
constexpr int kReadsPerTimeout = 10;

// Each process waits up to a quarter longer, so that few of them claim a stale lease at once.
Clock::duration WithJitter(Clock::duration timeout) {
  std::random_device random;
  return timeout + timeout * (random() % 256) / 1024;
}

}  // namespace

Lease::Lease(const SharedDirectory& directory, Clock::duration timeout)
    : directory_(directory), timeout_(WithJitter(timeout)) {}

bool Lease::Read() {
  FileSystem& files = directory_.files();
  const auto started = Clock::now();
  std::optional<Report> found;
  // O_NONBLOCK keeps a pipe with the lease's name from blocking the call.
  const int fd = files.Open(directory_.lease(), O_RDONLY | O_NONBLOCK);
  if (fd >= 0) {
    std::array<char, kMaxReportBytes> text;
    const int64_t length = files.Read(fd, std::as_writable_bytes(std::span(text)), 0);
    files.Close(fd);
    if (length > 0) found = Decode({text.data(), static_cast<size_t>(length)});
  }
  const auto now = Clock::now();
  const bool has_moved =
      found && report_ && (found->counter != report_->counter || found->holder != report_->holder);
  // A report that appears in a file that was absent or unreadable is new too.
  const bool is_new = has_moved || (found && !report_ && unchanged_since_);
  if (is_new || !unchanged_since_) unchanged_since_ = now;
  if (found) report_ = found;
  is_absent_ = IsGone(fd);
  is_free_ = is_absent_ || (found && found->holder == 0) ||
             started - *unchanged_since_ > timeout_ + kReadsPerTimeout * (now - started);
  return is_new;
}

// An exclusive creation also makes an NFS client drop a cached "not found".
int Lease::Write(const Report& report) {
  FileSystem& files = directory_.files();
  const std::string text = Encode(report);
  const int fd = is_absent_ ? directory_.Create(directory_.lease())
                            : files.Open(directory_.lease(), O_WRONLY | O_NONBLOCK);
  if (fd < 0) return fd;
  const int64_t written = files.Write(fd, std::as_bytes(std::span(text)), 0);
  const int closed = files.Close(fd);
  if (written < 0) return static_cast<int>(written);
  if (closed < 0) return closed;
  if (static_cast<size_t>(written) < text.size()) return -EIO;
  report_ = report;
  unchanged_since_ = Clock::now();
  is_absent_ = false;
  return 0;
}

}  // namespace ucm::capacity
