#include "ucm/file_system.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <tuple>

namespace ucm {
namespace {

constexpr int64_t kSecond = 1'000'000'000;

template <typename Call>
auto RetryOnEintr(Call call) -> decltype(call()) {
  while (true) {
    const auto result = call();
    if (result >= 0) return result;
    if (errno != EINTR) return -errno;
  }
}

class PosixFileSystem final : public FileSystem {
 public:
  int Open(const std::string& path, int flags) override {
    return RetryOnEintr([&] { return open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW, 0600); });
  }

  int64_t Read(int fd, std::span<std::byte> into, size_t offset) override {
    return RetryOnEintr([&] { return pread(fd, into.data(), into.size(), offset); });
  }

  int64_t Write(int fd, std::span<const std::byte> from, size_t offset) override {
    return RetryOnEintr([&] { return pwrite(fd, from.data(), from.size(), offset); });
  }

  // close() is not retried, because Linux frees the descriptor even when it reports EINTR.
  int Close(int fd) override { return close(fd) == 0 ? 0 : -errno; }

  int Stat(const std::string& path, FileInfo& info) override {
    struct stat status;
    if (const int error = RetryOnEintr([&] { return lstat(path.c_str(), &status); })) return error;
    info = {status.st_mtim.tv_sec * kSecond + status.st_mtim.tv_nsec,
            static_cast<size_t>(status.st_size), S_ISREG(status.st_mode)};
    return 0;
  }

  int SetTime(const std::string& path, std::optional<int64_t> time_ns) override {
    const timespec time =
        time_ns ? timespec{*time_ns / kSecond, *time_ns % kSecond} : timespec{0, UTIME_NOW};
    const timespec both[] = {time, time};
    return RetryOnEintr(
        [&] { return utimensat(AT_FDCWD, path.c_str(), both, AT_SYMLINK_NOFOLLOW); });
  }

  int Chmod(const std::string& path, unsigned mode) override {
    return RetryOnEintr([&] { return chmod(path.c_str(), mode); });
  }

  int Rename(const std::string& from, const std::string& to) override {
    return RetryOnEintr([&] { return rename(from.c_str(), to.c_str()); });
  }

  int Unlink(const std::string& path) override {
    return RetryOnEintr([&] { return unlink(path.c_str()); });
  }

  int MakeDirectory(const std::string& path) override {
    return RetryOnEintr([&] { return mkdir(path.c_str(), 0770); });
  }

  int List(const std::string& path, std::vector<std::string>& names) override {
    const auto close_directory = [](DIR* open) { closedir(open); };
    const std::unique_ptr<DIR, decltype(close_directory)> directory(opendir(path.c_str()));
    if (!directory) return -errno;
    while (true) {
      errno = 0;
      const dirent* entry = readdir(directory.get());
      if (!entry) return -errno;
      names.emplace_back(entry->d_name);
    }
  }

  int Ping(const std::string& path) override {
    struct statvfs status;
    return RetryOnEintr([&] { return statvfs(path.c_str(), &status); });
  }

  int Revalidate(const std::string& path) override {
    const std::string directory = path.substr(0, path.rfind('/'));
    // FUSE looks a name up again before it creates that name. This link() triggers the lookup but
    // always fails, because a directory cannot have a hard link.
    std::ignore = link(directory.c_str(), path.c_str());
    // NFS fetches a directory's attributes when it is opened, and drops its cached lookups if they
    // have changed.
    const int fd = Open(directory, O_RDONLY | O_DIRECTORY);
    return fd < 0 ? fd : Close(fd);
  }

  int Space(const std::string& path, DiskSpace& space) override {
    struct stat status;
    struct statvfs disk;
    if (const int error = RetryOnEintr([&] { return stat(path.c_str(), &status); })) return error;
    if (const int error = RetryOnEintr([&] { return statvfs(path.c_str(), &disk); })) return error;
    space = {status.st_dev, {}, {}};
    if (disk.f_blocks > 0) space.free_bytes = disk.f_bavail * disk.f_frsize;
    if (disk.f_files > 0) space.free_files = disk.f_favail;
    return 0;
  }
};

}  // namespace

std::shared_ptr<FileSystem> LocalFileSystem() { return std::make_shared<PosixFileSystem>(); }

int64_t WallTimeNs() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

bool IsGone(int64_t result) { return result == -ENOENT || result == -ESTALE; }

std::string ErrorText(int64_t result) {
  if (result == kUnmounted) return "its mount has gone";
  return std::generic_category().message(static_cast<int>(-result));
}

Status Failure(std::string_view action, const std::string& path, int64_t result) {
  return {Outcome::kFailed, "cannot " + std::string(action) + " " + path + ": " + ErrorText(result),
          static_cast<int>(-result)};
}

}  // namespace ucm
