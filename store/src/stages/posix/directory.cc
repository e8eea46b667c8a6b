#include "stages/posix/directory.h"

#include <fcntl.h>
#include <sys/random.h>

#include <cerrno>
#include <cstring>
#include <string_view>
#include <utility>

#include "format/names.h"

namespace ucm {
namespace {

constexpr size_t kMaxUnreadableBlocks = 65536;

// Owns a file descriptor that a FileSystem opened.
class Descriptor {
 public:
  Descriptor(FileSystem& files, const std::string& path, int flags)
      : files_(files), fd_(files.Open(path, flags)) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { Close(); }

  // The negated errno if opening failed.
  int fd() const { return fd_; }
  int Close() { return fd_ < 0 ? 0 : files_.Close(std::exchange(fd_, -EBADF)); }

 private:
  FileSystem& files_;
  int fd_;
};

uint64_t Fnv1a(std::string_view text) {
  uint64_t state = 0xCBF29CE484222325;
  for (char c : text) state = (state ^ static_cast<uint8_t>(c)) * 0x100000001B3;
  return state;
}

std::string Parent(const std::string& path) { return path.substr(0, path.rfind('/')); }

// Reads the file's bytes from `begin` to the same offset of `image`. It asks for the bytes up to
// `end`, but stops once it has reached `enough` or the end of the file. Returns the offset that it
// reached, or a negated errno.
int64_t ReadRange(FileSystem& files, int fd, std::span<std::byte> image, size_t begin, size_t end,
                  size_t enough) {
  // Direct I/O cannot continue from an unaligned offset, such as the end of a truncated file.
  while (begin < enough && (begin % kAlignment == 0 || !(fcntl(fd, F_GETFL) & O_DIRECT))) {
    const int64_t count = files.Read(fd, image.first(end).subspan(begin), begin);
    if (count < 0) return count;
    begin += count;
    if (count == 0) break;
  }
  return begin;
}

}  // namespace

Directory::Directory(std::string root, bool direct_io, FileSystem& files, const Recency& recency,
                     HealthMonitor& health)
    : root_(std::move(root)),
      seed_(Fnv1a(root_)),
      files_(files),
      recency_(recency),
      health_(health),
      direct_io_(direct_io) {}

uint64_t Directory::Weight(const Hash& hash) const {
  uint64_t x;
  std::memcpy(&x, hash.data(), sizeof x);
  x ^= seed_;  // The rest is SplitMix64's finaliser.
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

Status Directory::Probe() {
  if (const int result = files_.Ping(root_); result < 0) return Failure("reach", root_, result);
  // Data reads can hang while metadata calls still answer. So if reads are in flight and none has
  // finished since the last probe, the probe reads a file that worked before. Only a hang matters
  // here, because an error in one file says nothing about the mount.
  std::unique_lock lock(mutex_);
  if (std::exchange(reads_progressed_, false) || reads_in_flight_ == 0) return {};
  const std::string path = probe_path_;
  lock.unlock();
  alignas(kAlignment) std::array<std::byte, kAlignment> page;
  const Descriptor source(files_, path, O_RDONLY | (direct_io_ ? O_DIRECT : 0));
  if (source.fd() >= 0) files_.Read(source.fd(), page, 0);
  return {};
}

Status Directory::Find(const Address& address, bool fresh) {
  const std::string path = names::BlockPath(root_, address);
  FileInfo info;
  int result = StatBlock(path, info);
  if (fresh && IsGone(result) && (result = Revalidate(path)) == 0) result = StatBlock(path, info);
  if (IsGone(result)) return {Outcome::kMissing};
  return result < 0 ? Failure("look up", path, result) : Status{};
}

Status Directory::Read(const Address& address, const BlockFile& file, PartRange parts,
                       std::span<std::byte> image) {
  const std::string path = names::BlockPath(root_, address);
  if (FileInfo info; recency_.Expires() && IsGone(StatBlock(path, info)))
    return {Outcome::kMissing};
  // Reading one page past the expected end detects a file that is too long.
  const size_t limit =
      AlignUp(file.offset(parts.end)) + (parts.end == file.parts() ? kAlignment : 0);

  NoteRead(path, +1, false);
  const int64_t length = WithDirectFallback([&](int flags) -> int64_t {
    const Descriptor source(files_, path, O_RDONLY | flags);
    if (source.fd() < 0) return source.fd();
    // The header says where the parts are. A load that starts at the first part gets the header and
    // the parts in one read.
    const size_t header = file.offset(0);
    const int64_t reached =
        ReadRange(files_, source.fd(), image, 0, parts.first == 0 ? limit : header, header);
    if (reached < static_cast<int64_t>(header)) return reached;
    const auto [begin, end] = file.Locate(image, parts);
    const size_t from = std::max(begin, static_cast<size_t>(reached));
    return ReadRange(files_, source.fd(), image, from, std::min(limit, end + kAlignment), end);
  });
  NoteRead(path, -1, length > 0);
  // Only I/O errors count against health, because a file's contents say nothing about the mount.
  health_.Record(HealthMonitor::kRead,
                 length < 0 && !IsGone(length) ? Failure("read", path, length) : Status{});
  if (IsGone(length)) return {Outcome::kMissing};
  if (length < 0) {
    MarkUnreadable(address);
    return Failure("read", path, length);
  }

  Status status = file.Decode(address, image, length, parts);
  if (status.outcome == Outcome::kDamaged) RemoveOrNotice(path);
  if (!status.ok()) status.error = "cannot use " + path + ": " + status.error;
  return status;
}

bool Directory::TouchIfUsable(const Address& address, int64_t time_ns) {
  return !TakeUnreadable(address) && Touch(address, time_ns);
}

Status Directory::Write(const Address& address, std::span<const std::byte> image, int64_t time_ns) {
  const std::string path = names::BlockPath(root_, address);
  // The name is random, because process ids collide between containers.
  std::array<uint8_t, names::kRandomBytes> random;
  if (getrandom(random.data(), random.size(), 0) < 0) return Failure("write", path, -errno);
  const std::string directory = Parent(path);
  const std::string temporary =
      directory + "/" + std::string(names::kTemporaryPrefix) + names::Hex(random);

  int64_t result =
      WithDirectFallback([&](int flags) { return WriteTemporary(temporary, flags, image); });
  if (result == 0) {
    ShareWithGroup(temporary, 0660);
    result = files_.Rename(temporary, path);
    if (result < 0) {
      RemoveOrNotice(temporary);
      // On NFS, a retransmitted rename reports an error although the first attempt succeeded.
      if (Exists(path)) result = 0;
    }
  }
  // The time is set after the rename, because an old time would make the temporary file look
  // abandoned.
  if (result == 0) SetTime(path, time_ns);
  SweepIfDue(directory);
  return result < 0 ? Failure("write", path, result) : Status{};
}

// Processes round their times to different steps, so the file may already have a later time. That
// time is kept.
bool Directory::Touch(const Address& address, int64_t time_ns) {
  const std::string path = names::BlockPath(root_, address);
  FileInfo info;
  if (StatBlock(path, info) < 0) return false;
  if (info.changed_ns < time_ns) SetTime(path, time_ns);
  return true;
}

// An expired block is reported as absent, so no use revives it, and a save replaces it.
int Directory::StatBlock(const std::string& path, FileInfo& info) {
  const int result = files_.Stat(path, info);
  return result == 0 && recency_.HasExpired(info.changed_ns) ? -ENOENT : result;
}

bool Directory::Exists(const std::string& path) {
  FileInfo info;
  return files_.Stat(path, info) == 0;
}

// The cached "not found" can also be for a parent directory, so the parents are revalidated as far
// as needed.
int Directory::Revalidate(const std::string& path) {
  const int result = files_.Revalidate(path);
  if (!IsGone(result) || Parent(path).size() <= root_.size()) return result;
  if (int error = Revalidate(Parent(path))) return error;
  return files_.Revalidate(path);
}

// On another user's file only the present time can be set, which loses the order within a chain.
void Directory::SetTime(const std::string& path, int64_t time_ns) {
  int result = files_.SetTime(path, time_ns);
  if (result == -EPERM) result = files_.SetTime(path, std::nullopt);
  if (result < 0 && !IsGone(result) && result != -EROFS) {
    health_.Notice("touch " + root_, Failure("record a use of", path, result).error);
  }
}

void Directory::NoteRead(const std::string& path, int change, bool good) {
  std::lock_guard lock(mutex_);
  reads_progressed_ |= change < 0 || reads_in_flight_ == 0;
  reads_in_flight_ += change;
  if (good || probe_path_.empty()) probe_path_ = path;
}

// Runs `attempt` with O_DIRECT, and again without if the mount refuses it. Some mounts refuse
// O_DIRECT when a file is opened, and others only at a read or write.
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

// The file is not fsynced. If a power cut leaves it incomplete, it fails its checksums and counts
// as damaged.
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
  if (error != 0 && Exists(path)) RemoveOrNotice(path);
  return error;
}

// The root itself is never created, because a missing root means that its mount is missing.
int Directory::MakeDirectories(const std::string& path) {
  int result = files_.MakeDirectory(path);
  if (IsGone(result) && Parent(path).size() > root_.size()) {
    if (int error = MakeDirectories(Parent(path))) return error;
    result = files_.MakeDirectory(path);
  }
  if (result == 0) ShareWithGroup(path, 02770);
  return result == -EEXIST ? 0 : result;
}

// The mode is set explicitly, because the usual umask would keep the rest of the group from
// writing.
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

// A read error may be the mount's fault, so the file is not deleted. It is only marked for the next
// save to replace.
void Directory::MarkUnreadable(const Address& address) {
  std::lock_guard lock(mutex_);
  if (unreadable_.size() >= kMaxUnreadableBlocks) unreadable_.clear();
  unreadable_.insert(address);
}

bool Directory::TakeUnreadable(const Address& address) {
  std::lock_guard lock(mutex_);
  return unreadable_.erase(address) > 0;
}

// Deletes the temporary files that killed writers left behind. Each directory is swept when this
// process writes to it, at most once an hour, so start-up needs no scan.
void Directory::SweepIfDue(const std::string& directory) {
  {
    std::lock_guard lock(mutex_);
    if (Clock::now() >= sweep_again_) {
      swept_.clear();
      sweep_again_ = Clock::now() + names::kAbandonedAfter;
    }
    if (!swept_.insert(directory).second) return;
  }
  std::vector<std::string> entries;
  if (const int result = files_.List(directory, entries); result < 0 && !IsGone(result)) {
    health_.Notice("list " + root_, Failure("list", directory, result).error);
  }
  for (const std::string& name : entries) {
    if (!names::IsTemporary(name)) continue;
    const std::string path = directory + "/" + name;
    FileInfo info;
    if (files_.Stat(path, info) == 0 &&
        WallTimeNs() - info.changed_ns > names::kAbandonedAfter.count()) {
      RemoveOrNotice(path);
    }
  }
}

}  // namespace ucm
