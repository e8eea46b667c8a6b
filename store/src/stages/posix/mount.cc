#include "stages/posix/mount.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <climits>
#include <map>
#include <stdexcept>
#include <string_view>

#include "core/owned_fd.h"

namespace ucm {
namespace {

constexpr char kMountTable[] = "/proc/thread-self/mounts";

std::string ProcPathOf(int fd) { return "/proc/thread-self/fd/" + std::to_string(fd); }

// Returns whether `path` is `directory` or lies under it.
bool IsPathPrefix(std::string_view directory, std::string_view path) {
  return path.starts_with(directory) && (path.size() == directory.size() ||
                                         directory.ends_with('/') || path[directory.size()] == '/');
}

// The mount table writes whitespace and backslashes as a backslash and three octal digits.
std::string Unescaped(std::string field) {
  for (size_t at = 0; (at = field.find('\\', at)) != field.npos; ++at) {
    field.replace(at, 4, 1, static_cast<char>(std::stoi(field.substr(at + 1, 3), nullptr, 8)));
  }
  return field;
}

// Returns the sorted mount points. A point appears once for each mount that is stacked on it.
// Throws std::system_error.
std::vector<std::string> MountPoints() {
  const OwnedFd source(open(kMountTable, O_RDONLY | O_CLOEXEC), kMountTable);
  std::string table;
  std::array<char, 4096> chunk;
  while (const ssize_t count = read(source.get(), chunk.data(), chunk.size())) {
    if (count < 0) throw std::system_error(errno, std::generic_category(), kMountTable);
    table.append(chunk.data(), count);
  }
  std::vector<std::string> points;
  for (size_t line = 0; line < table.size(); line = table.find('\n', line) + 1) {
    const size_t start = table.find(' ', line) + 1;  // The mount point is the second field.
    points.push_back(Unescaped(table.substr(start, table.find(' ', start) - start)));
  }
  std::ranges::sort(points);
  return points;
}

class MountedFiles final : public FileSystem {
 public:
  MountedFiles(std::shared_ptr<FileSystem> files, const std::vector<std::string>& roots)
      : files_(std::move(files)) {
    for (const std::string& root : roots) mounts_.push_back(Mount::Of(root));
    // One root can be a mount inside another, so the longest root is matched first.
    std::ranges::sort(mounts_, std::greater(), [](auto& mount) { return mount->root().size(); });
  }

  int Open(const std::string& path, int flags) override {
    if ((flags & O_ACCMODE) == O_RDONLY) return files_->Open(path, flags);
    return At(path, [&](auto& name) { return files_->Open(name, flags); });
  }
  int64_t Read(int fd, std::span<std::byte> into, size_t offset) override {
    return files_->Read(fd, into, offset);
  }
  int64_t Write(int fd, std::span<const std::byte> from, size_t offset) override {
    return files_->Write(fd, from, offset);
  }
  int Close(int fd) override { return files_->Close(fd); }
  int Stat(const std::string& path, FileInfo& info) override { return files_->Stat(path, info); }
  int Revalidate(const std::string& path) override { return files_->Revalidate(path); }

  int SetTime(const std::string& path, std::optional<int64_t> time_ns) override {
    return At(path, [&](auto& name) { return files_->SetTime(name, time_ns); });
  }
  int Chmod(const std::string& path, unsigned mode) override {
    return At(path, [&](auto& name) { return files_->Chmod(name, mode); });
  }
  int Rename(const std::string& from, const std::string& to) override {
    Mount& mount = MountOf(from);
    const size_t below = mount.root().size();
    return mount.WithRoot([&](const std::string& root) {
      return files_->Rename(root + from.substr(below), root + to.substr(below));
    });
  }
  int Unlink(const std::string& path) override {
    return At(path, [&](auto& name) { return files_->Unlink(name); });
  }
  int MakeDirectory(const std::string& path) override {
    return At(path, [&](auto& name) { return files_->MakeDirectory(name); });
  }
  int List(const std::string& path, std::vector<std::string>& names) override {
    return At(path, [&](auto& name) { return files_->List(name, names); });
  }
  int Ping(const std::string& path) override {
    return At(path, [&](auto& name) { return files_->Ping(name); });
  }
  int Space(const std::string& path, DiskSpace& space) override {
    return At(path, [&](auto& name) { return files_->Space(name, space); });
  }

 private:
  // Every path of the store starts with one of its roots.
  Mount& MountOf(const std::string& path) const {
    return **std::ranges::find_if(mounts_, [&](auto& m) { return IsPathPrefix(m->root(), path); });
  }

  int At(const std::string& path, const std::function<int(const std::string&)>& call) const {
    Mount& mount = MountOf(path);
    return mount.WithRoot(
        [&](const std::string& root) { return call(root + path.substr(mount.root().size())); });
  }

  const std::shared_ptr<FileSystem> files_;
  std::vector<std::shared_ptr<Mount>> mounts_;
};

}  // namespace

std::shared_ptr<Mount> Mount::Of(const std::string& root) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<Mount>> held;
  std::lock_guard lock(mutex);
  std::erase_if(held, [](const auto& each) { return each.second.expired(); });
  auto mount = held[root].lock();
  if (!mount) held[root] = mount = std::shared_ptr<Mount>(new Mount(root));
  return mount;
}

Mount::Mount(std::string root) : root_(std::move(root)), mount_points_(MountPoints()) {}

int Mount::WithRoot(const std::function<int(const std::string&)>& call) {
  const int fd = Open();
  if (fd < 0) return fd;
  const OwnedFd directory(fd, "open");
  return call(ProcPathOf(fd));
}

int Mount::Open() {
  const int fd = open(root_.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC);
  if (fd < 0) return -errno;
  OwnedFd directory(fd, "open");
  try {
    const int error = Check(fd);
    return error ? error : directory.Release();
  } catch (const std::system_error& error) {
    return -error.code().value();
  }
}

int Mount::Check(int fd) {
  struct stat status;
  if (fstat(fd, &status) < 0) return -errno;
  const Identity identity(status.st_dev, status.st_ino);
  if (std::lock_guard lock(mutex_); identity == last_verified_) return 0;

  std::array<char, PATH_MAX> target;
  const ssize_t length = readlink(ProcPathOf(fd).c_str(), target.data(), target.size());
  if (length < 0) return -errno;
  const std::string_view real_path(target.data(), length);
  std::vector<std::string> needed = mount_points_;
  std::erase_if(needed, [&](const std::string& point) { return !IsPathPrefix(point, real_path); });
  if (!std::ranges::includes(MountPoints(), needed)) return kUnmounted;
  // `fd` may refer to the disk beneath, if it was opened just before the mount came back.
  if (stat(root_.c_str(), &status) < 0) return -errno;
  if (identity != Identity(status.st_dev, status.st_ino)) return kUnmounted;
  std::lock_guard lock(mutex_);
  last_verified_ = identity;
  return 0;
}

std::shared_ptr<FileSystem> OnlyWhileMounted(std::shared_ptr<FileSystem> files,
                                             const std::vector<std::string>& roots) {
  return std::make_shared<MountedFiles>(std::move(files), roots);
}

}  // namespace ucm
