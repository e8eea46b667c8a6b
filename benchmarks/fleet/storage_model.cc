// A preloaded library that makes one directory behave like slower storage.
//
// It wraps the C library's file calls, so every contender meets the same model whatever its code.
// A call on a file in the directory first takes a fixed delay. A read or a write then moves its
// bytes over one link, which the calls in flight share equally. storage.py builds and drives it.
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <string_view>
#include <thread>

// The C library's own function of that name.
#define REAL(name)                                                                       \
  ([] {                                                                                  \
    static const auto real = reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name)); \
    return real;                                                                         \
  }())

namespace {

// A waiting call looks this often whether the model has been turned off.
constexpr double kLongestSleep = 0.25;
constexpr int kMaxDescriptors = 1 << 16;

struct Model {
  std::atomic<bool> is_on;
  char root[PATH_MAX];
  double delay, bytes_per_second, scale;
  off_t header_bytes;
  std::atomic<int64_t> operations, read_bytes, written_bytes;
  // The time that threads were meant to sleep, and the time by which they woke late.
  std::atomic<double> slept, overslept;
  std::atomic<bool> is_inside[kMaxDescriptors];
} model;

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void SleepUntil(double time) {
  const double seconds = std::max(time - Now(), 0.0);
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  model.slept += seconds;
  model.overslept += Now() - time;
}

// Shares a bandwidth equally among transfers. Its books are kept by the clock, so a thread that
// wakes late delays only itself, and wastes none of the link.
class Link {
 public:
  void Transfer(double bytes) {
    std::unique_lock lock(mutex_);
    Advance();
    const double end = served_ + bytes;
    ends_.insert(end);
    while (served_ < end && model.is_on) {
      const double wake = updated_ + std::min(SecondsUntil(end), kLongestSleep);
      lock.unlock();
      SleepUntil(wake);
      lock.lock();
      Advance();
    }
  }

  void Clear() {
    std::lock_guard lock(mutex_);
    if (!ends_.empty()) served_ = *ends_.rbegin();
    ends_.clear();
  }

 private:
  void Advance() {
    const double now = Now();
    double bytes = (now - updated_) * model.bytes_per_second;
    updated_ = now;
    while (!ends_.empty()) {
      const double needed = (*ends_.begin() - served_) * ends_.size();
      if (needed > bytes) {
        served_ += bytes / ends_.size();
        return;
      }
      bytes -= needed;
      served_ = *ends_.begin();
      ends_.erase(ends_.begin());
    }
  }

  // A transfer that starts later can only make this longer.
  double SecondsUntil(double end) const {
    double bytes = 0;
    for (double each : ends_) bytes += std::min(each, end) - served_;
    return bytes / model.bytes_per_second;
  }

  std::mutex mutex_;
  double updated_ = 0;
  // The bytes that a transfer would have moved if it had been in flight from the start, and the
  // value of that count at which each transfer in flight ends.
  double served_ = 0;
  std::multiset<double> ends_;
};

Link& TheLink() {
  static Link& link = *new Link;  // Threads may still use it while the process exits.
  return link;
}

bool IsInside(int fd) {
  return model.is_on && fd >= 0 && fd < kMaxDescriptors && model.is_inside[fd];
}

bool IsInside(int directory, const char* path) {
  if (!model.is_on) return false;
  if (path[0] != '/') return IsInside(directory);
  const std::string_view name = path, root = model.root;
  for (std::string_view descriptors : {"/proc/thread-self/fd/", "/proc/self/fd/"}) {
    if (name.starts_with(descriptors)) return IsInside(std::atoi(path + descriptors.size()));
  }
  return name.starts_with(root) && (name.size() == root.size() || name[root.size()] == '/');
}

bool IsInside(const char* path) { return IsInside(AT_FDCWD, path); }

// Keeps the real call's errno across the model's own calls.
struct KeepErrno {
  int kept = errno;
  ~KeepErrno() { errno = kept; }
};

// The real call's time counts towards the delay.
void Delay(double started) {
  const KeepErrno keep;
  ++model.operations;
  SleepUntil(started + model.delay);
}

template <typename Call>
auto Operation(bool is_inside, Call call) {
  if (!is_inside) return call();
  const double started = Now();
  const auto result = call();
  Delay(started);
  return result;
}

// A client has the attributes of the directories that it works in, so asking for them is free.
template <typename Status, typename Call>
int Stat(bool is_inside, const Status* status, Call call) {
  if (!is_inside) return call();
  const double started = Now();
  const int result = call();
  if (result != 0 || !S_ISDIR(status->st_mode)) Delay(started);
  return result;
}

int Open(int directory, const char* path, int flags, va_list rest) {
  const mode_t mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0;
  const bool is_inside = IsInside(directory, path);
  // The real files are in memory, which need not support direct I/O. O_PATH opens nothing.
  if (is_inside) flags &= ~O_DIRECT;
  const int fd = Operation(is_inside && !(flags & O_PATH),
                           [&] { return REAL(openat)(directory, path, flags, mode); });
  if (is_inside && fd >= kMaxDescriptors) std::abort();
  if (fd >= 0 && fd < kMaxDescriptors) model.is_inside[fd] = is_inside;
  return fd;
}

// A negative offset stands for the descriptor's own. A file's header is as large here as it is in
// production, so only the bytes after it are scaled.
template <typename Call>
ssize_t Transfer(std::atomic<int64_t>& total, int fd, off_t offset, Call call) {
  if (!IsInside(fd)) return call();
  if (offset < 0) offset = lseek(fd, 0, SEEK_CUR);
  const ssize_t count = Operation(true, call);
  if (count <= 0) return count;
  const off_t header = std::clamp<off_t>(model.header_bytes - offset, 0, count);
  const double bytes = header + (count - header) * model.scale;
  TheLink().Transfer(bytes);
  total += bytes;
  return count;
}

}  // namespace

#define OPEN(name, directory, ...)                     \
  int name(__VA_ARGS__, int flags, ...) {              \
    va_list rest;                                      \
    va_start(rest, flags);                             \
    const int fd = Open(directory, path, flags, rest); \
    va_end(rest);                                      \
    return fd;                                         \
  }
#define OPERATION(type, name, parameters, arguments, is_inside)        \
  type name parameters {                                               \
    return Operation(is_inside, [&] { return REAL(name) arguments; }); \
  }
#define STAT(name, parameters, arguments, is_inside)                      \
  int name parameters {                                                   \
    return Stat(is_inside, status, [&] { return REAL(name) arguments; }); \
  }
#define TRANSFER(name, total, offset, parameters, arguments)                        \
  ssize_t name parameters {                                                         \
    return Transfer(model.total, fd, offset, [&] { return REAL(name) arguments; }); \
  }

using Path = const char*;

extern "C" {

void storage_model_start(Path root, double delay, double bytes_per_second, double scale,
                         int64_t header_bytes) {
  std::snprintf(model.root, sizeof model.root, "%s", root);
  model.delay = delay;
  model.bytes_per_second = bytes_per_second;
  model.scale = scale;
  model.header_bytes = header_bytes;
  model.operations = model.read_bytes = model.written_bytes = 0;
  model.slept = model.overslept = 0;
  // Linux would add up to 50 µs to each sleep. The threads that start from now on inherit this.
  prctl(PR_SET_TIMERSLACK, 1);
  TheLink().Clear();
  model.is_on = true;
}

void storage_model_stop() { model.is_on = false; }

void storage_model_count(int64_t* counts) {
  counts[0] = model.operations;
  counts[1] = model.read_bytes;
  counts[2] = model.written_bytes;
}

double storage_model_lateness() { return model.slept > 0 ? model.overslept / model.slept : 0; }

// Closing a file that was only read costs no round trip.
int close(int fd) {
  const bool was_written = IsInside(fd) && (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY;
  if (fd >= 0 && fd < kMaxDescriptors) model.is_inside[fd] = false;
  return Operation(was_written, [&] { return REAL(close)(fd); });
}

// clang-format off
OPEN(open, AT_FDCWD, Path path)
OPEN(open64, AT_FDCWD, Path path)
OPEN(openat, at, int at, Path path)
OPEN(openat64, at, int at, Path path)

STAT(stat, (Path path, struct stat* status), (path, status), IsInside(path))
STAT(lstat, (Path path, struct stat* status), (path, status), IsInside(path))
STAT(stat64, (Path path, struct stat64* status), (path, status), IsInside(path))
STAT(lstat64, (Path path, struct stat64* status), (path, status), IsInside(path))
STAT(fstatat, (int at, Path path, struct stat* status, int flags), (at, path, status, flags), IsInside(at, path))
STAT(fstatat64, (int at, Path path, struct stat64* status, int flags), (at, path, status, flags), IsInside(at, path))

OPERATION(int, access, (Path path, int mode), (path, mode), IsInside(path))
OPERATION(int, faccessat, (int at, Path path, int mode, int flags), (at, path, mode, flags), IsInside(at, path))
OPERATION(int, chmod, (Path path, mode_t mode), (path, mode), IsInside(path))
OPERATION(int, fchmod, (int fd, mode_t mode), (fd, mode), IsInside(fd))
OPERATION(int, utimensat, (int at, Path path, const timespec times[2], int flags), (at, path, times, flags), IsInside(at, path))
OPERATION(int, futimens, (int fd, const timespec times[2]), (fd, times), IsInside(fd))
OPERATION(int, fsync, (int fd), (fd), IsInside(fd))
OPERATION(int, mkdir, (Path path, mode_t mode), (path, mode), IsInside(path))
OPERATION(int, link, (Path from, Path to), (from, to), IsInside(to))
OPERATION(int, rename, (Path from, Path to), (from, to), IsInside(to))
OPERATION(int, unlink, (Path path), (path), IsInside(path))
OPERATION(int, statvfs, (Path path, struct statvfs* status), (path, status), IsInside(path))
OPERATION(int, statvfs64, (Path path, struct statvfs64* status), (path, status), IsInside(path))
OPERATION(DIR*, opendir, (Path path), (path), IsInside(path))

TRANSFER(read, read_bytes, -1, (int fd, void* into, size_t size), (fd, into, size))
TRANSFER(readv, read_bytes, -1, (int fd, const iovec* into, int count), (fd, into, count))
TRANSFER(pread, read_bytes, at, (int fd, void* into, size_t size, off_t at), (fd, into, size, at))
TRANSFER(pread64, read_bytes, at, (int fd, void* into, size_t size, off64_t at), (fd, into, size, at))
TRANSFER(preadv, read_bytes, at, (int fd, const iovec* into, int count, off_t at), (fd, into, count, at))
TRANSFER(write, written_bytes, -1, (int fd, const void* from, size_t size), (fd, from, size))
TRANSFER(writev, written_bytes, -1, (int fd, const iovec* from, int count), (fd, from, count))
TRANSFER(pwrite, written_bytes, at, (int fd, const void* from, size_t size, off_t at), (fd, from, size, at))
TRANSFER(pwrite64, written_bytes, at, (int fd, const void* from, size_t size, off64_t at), (fd, from, size, at))
TRANSFER(pwritev, written_bytes, at, (int fd, const iovec* from, int count, off_t at), (fd, from, count, at))
// clang-format on

}  // extern "C"
