#include "directory.h"

#include <fcntl.h>
#include <sys/random.h>

#include <cerrno>
#include <cstring>
#include <ctime>
#include <string_view>
#include <system_error>
#include <utility>

namespace ucm {
namespace {

constexpr std::string_view kTemporaryPrefix = ".tmp-";
constexpr size_t kFanOutDigits = 3;
constexpr size_t kMaxUnreadable = 65536;
// Far longer than any write, and than the skew between hosts' clocks.
constexpr std::chrono::seconds kAbandonedAfter = std::chrono::hours(1);

class Descriptor {
 public:
  Descriptor(FileSystem& files, const std::string& path, int flags)
      : files_(files), fd_(files.Open(path, flags)) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { Close(); }

  // Negative if opening failed: the negated errno.
  int fd() const { return fd_; }
  int Close() { return fd_ < 0 ? 0 : files_.Close(std::exchange(fd_, -EBADF)); }

 private:
  FileSystem& files_;
  int fd_;
};

std::string Hex(std::span<const uint8_t> bytes) {
  std::string text;
  for (uint8_t byte : bytes) {
    text += "0123456789abcdef"[byte >> 4];
    text += "0123456789abcdef"[byte & 15];
  }
  return text;
}

uint64_t Fnv1a(std::string_view text) {
  uint64_t state = 0xCBF29CE484222325;
  for (char c : text) state = (state ^ static_cast<uint8_t>(c)) * 0x100000001B3;
  return state;
}

std::string Parent(const std::string& path) { return path.substr(0, path.rfind('/')); }

// NFS reports a file that another host has removed as stale.
bool IsGone(int64_t result) { return result == -ENOENT || result == -ESTALE; }

Status Failure(std::string_view action, const std::string& path, int64_t result) {
  const std::string cause = std::generic_category().message(static_cast<int>(-result));
  return {Outcome::kFailed, "cannot " + std::string(action) + " " + path + ": " + cause};
}

// Reads the bytes [begin, end) of a file to the same place in `image`. Returns how far it got.
int64_t ReadRange(FileSystem& files, int fd, std::span<std::byte> image, size_t begin, size_t end,
                  size_t enough) {
  while (begin < enough) {
    const int64_t count = files.Read(fd, image.first(end).subspan(begin), begin);
    if (count < 0) return count;
    begin += count;
    // Direct I/O cannot go on from the ragged end of a truncated file.
    if (count == 0 || (begin % kAlignment != 0 && (fcntl(fd, F_GETFL) & O_DIRECT))) break;
  }
  return begin;
}

}  // namespace

Directory::Directory(std::string root, bool direct_io, FileSystem& files, HealthMonitor& health)
    : root_(std::move(root)),
      seed_(Fnv1a(root_)),
      files_(files),
      health_(health),
      direct_io_(direct_io) {}

uint64_t Directory::Weight(const Hash& hash) const {
  uint64_t x;
  std::memcpy(&x, hash.data(), sizeof x);
  x ^= seed_;  // then SplitMix64's finaliser
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

Status Directory::Ping() {
  const int result = files_.Ping(root_);
  return result < 0 ? Failure("reach", root_, result) : Status{};
}

Status Directory::Find(const Address& address) {
  const std::string path = PathOf(address);
  const int64_t result = files_.Stat(path);
  if (IsGone(result)) return {Outcome::kMissing};
  return result < 0 ? Failure("look up", path, result) : Status{};
}

Status Directory::Read(const Address& address, const BlockFile& file, PartRange parts,
                       std::span<std::byte> image) {
  const std::string path = PathOf(address);
  const size_t begin = parts.first == 0 ? 0 : AlignDown(file.offset(parts.first));
  const size_t enough = AlignUp(file.offset(parts.end));
  // Asking for a page too many shows a file that is too long.
  const size_t end = parts.end == file.parts() ? enough + kAlignment : enough;

  const int64_t length = WithDirectFallback([&](int flags) -> int64_t {
    const Descriptor source(files_, path, O_RDONLY | flags);
    if (source.fd() < 0) return source.fd();
    if (begin > 0) {
      const size_t header = file.offset(0);
      const int64_t reached = ReadRange(files_, source.fd(), image, 0, header, header);
      if (reached < static_cast<int64_t>(header)) return reached;
    }
    return ReadRange(files_, source.fd(), image, begin, end, enough);
  });
  if (IsGone(length)) return {Outcome::kMissing};
  if (length < 0) {
    MarkUnreadable(address);
    return Failure("read", path, length);
  }

  Status status = file.Verify(address, image.first(length), parts);
  if (status.outcome == Outcome::kDamaged) RemoveOrNotice(path);
  if (!status.ok()) status.error = "cannot use " + path + ": " + status.error;
  return status;
}

Status Directory::Write(const Address& address, std::span<const std::byte> image) {
  const std::string path = PathOf(address);
  if (!TakeUnreadable(address) && files_.Stat(path) >= 0) return {};

  // Process ids collide between containers, so the name is random.
  std::array<uint8_t, 16> random;
  if (getrandom(random.data(), random.size(), 0) < 0) return Failure("write", path, -errno);
  const std::string directory = Parent(path);
  const std::string temporary = directory + "/" + std::string(kTemporaryPrefix) + Hex(random);

  int64_t result =
      WithDirectFallback([&](int flags) { return WriteTemporary(temporary, flags, image); });
  if (result == 0) {
    ShareWithGroup(temporary, 0660);
    result = files_.Rename(temporary, path);
    if (result < 0) {
      RemoveOrNotice(temporary);
      // On NFS a rename that is sent twice succeeds, and then reports that it failed.
      if (files_.Stat(path) >= 0) result = 0;
    }
  }
  SweepIfDue(directory);
  return result < 0 ? Failure("write", path, result) : Status{};
}

std::string Directory::PathOf(const Address& address) const {
  const auto& [ns, group, shard] = address.partition;
  const std::string name = Hex(address.hash);
  return root_ + "/ucm-adapt-v1/" + Hex(ns) + "/" + name.substr(0, kFanOutDigits) + "/" + name +
         "." + std::to_string(group) + "." + std::to_string(shard);
}

// Some mounts refuse O_DIRECT when a file is opened, and others only when it is used.
template <typename Attempt>
int64_t Directory::WithDirectFallback(Attempt attempt) {
  if (!direct_io_) return attempt(0);
  int64_t result = attempt(O_DIRECT);
  if (result != -EINVAL && result != -EOPNOTSUPP) return result;
  result = attempt(0);
  if (result >= 0 && direct_io_.exchange(false)) {
    health_.Notice("direct " + root_, root_ + " does not support direct I/O; using buffered I/O");
  }
  return result;
}

// There is no fsync: a file that a power cut leaves incomplete fails its checksums.
int Directory::WriteTemporary(const std::string& path, int flags,
                              std::span<const std::byte> image) {
  flags |= O_WRONLY | O_CREAT | O_EXCL;
  std::optional<Descriptor> target(std::in_place, files_, path, flags);
  if (IsGone(target->fd())) {
    if (int error = MakeDirectories(Parent(path))) return error;
    target.emplace(files_, path, flags);
  }
  int error = std::min(target->fd(), 0);
  for (size_t written = 0; error == 0 && written < image.size();) {
    const int64_t count = files_.Write(target->fd(), image.subspan(written), written);
    if (count <= 0) error = count < 0 ? static_cast<int>(count) : -EIO;
    written += count;
  }
  // NFS reports a failed write only when the file is closed.
  if (const int closed = target->Close(); error == 0) error = closed;
  // An open that rejects O_DIRECT has already created the file.
  if (error != 0 && files_.Stat(path) >= 0) RemoveOrNotice(path);
  return error;
}

// The root is never created: where it is missing, so is the mount.
int Directory::MakeDirectories(const std::string& path) {
  int result = files_.MakeDirectory(path);
  if (IsGone(result) && Parent(path).size() > root_.size()) {
    if (int error = MakeDirectories(Parent(path))) return error;
    result = files_.MakeDirectory(path);
  }
  if (result == 0) ShareWithGroup(path, 02770);
  return result == -EEXIST ? 0 : result;
}

// Explicit, since the usual umask would keep the rest of the group from writing.
void Directory::ShareWithGroup(const std::string& path, unsigned mode) {
  if (const int result = files_.Chmod(path, mode); result < 0) {
    health_.Notice("chmod " + root_, Failure("set the mode of", path, result).error +
                                         "; other users may be unable to share this store");
  }
}

void Directory::RemoveOrNotice(const std::string& path) {
  if (const int result = files_.Unlink(path); result < 0 && !IsGone(result)) {
    health_.Notice("unlink " + root_, Failure("remove", path, result).error);
  }
}

// A read error may be the mount's fault, so the file is not removed, only replaced.
void Directory::MarkUnreadable(const Address& address) {
  std::lock_guard lock(mutex_);
  if (unreadable_.size() >= kMaxUnreadable) unreadable_.clear();
  unreadable_.insert(address);
}

bool Directory::TakeUnreadable(const Address& address) {
  std::lock_guard lock(mutex_);
  return unreadable_.erase(address) > 0;
}

// Collects what killed writers left. Sweeping where we write spares start-up a scan.
void Directory::SweepIfDue(const std::string& directory) {
  {
    std::lock_guard lock(mutex_);
    if (Clock::now() >= sweep_again_) {
      swept_.clear();
      sweep_again_ = Clock::now() + kAbandonedAfter;
    }
    if (!swept_.insert(directory).second) return;
  }
  std::vector<std::string> names;
  if (const int result = files_.List(directory, names); result < 0 && !IsGone(result)) {
    health_.Notice("list " + root_, Failure("list", directory, result).error);
  }
  for (const std::string& name : names) {
    if (!name.starts_with(kTemporaryPrefix)) continue;
    const std::string path = directory + "/" + name;
    const int64_t changed = files_.Stat(path);
    if (changed >= 0 && std::time(nullptr) - changed > kAbandonedAfter.count()) {
      RemoveOrNotice(path);
    }
  }
}

}  // namespace ucm
