#include "stages/posix/directory.h"

#include <fcntl.h>

#include <cerrno>
#include <cstring>
#include <string_view>
#include <utility>

#include "format/alignment.h"
#include "format/names.h"

namespace ucm {
namespace {

constexpr size_t kMaxUnreadableBlocks = 65536;

uint64_t Fnv1a(std::string_view text) {
  uint64_t state = 0xCBF29CE484222325;
  for (char c : text) state = (state ^ static_cast<uint8_t>(c)) * 0x100000001B3;
  return state;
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
  if (const int fd = files_.Open(path, O_RDONLY | (direct_io_ ? O_DIRECT : 0)); fd >= 0) {
    files_.Read(fd, page, 0);
    files_.Close(fd);
  }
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

bool Directory::TouchIfUsable(const Address& address, int64_t time_ns) {
  return !TakeUnreadable(address) && Touch(address, time_ns);
}

// Processes round their times to different steps, so the file may already have a later time. That
// time is kept.
bool Directory::Touch(const Address& address, int64_t time_ns) {
  const std::string path = names::BlockPath(root_, address);
  FileInfo info;
  if (StatBlock(path, info) < 0) return false;
  return info.changed_ns >= time_ns || SetTime(path, time_ns);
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
  if (!IsGone(result) || names::Parent(path).size() <= root_.size()) return result;
  if (int error = Revalidate(names::Parent(path))) return error;
  return files_.Revalidate(path);
}

// On another user's file only the present time can be set, which loses the order within a chain.
// Returns false if the file has gone.
bool Directory::SetTime(const std::string& path, int64_t time_ns) {
  int result = files_.SetTime(path, time_ns);
  if (result == -EPERM) result = files_.SetTime(path, std::nullopt);
  if (result < 0 && !IsGone(result) && result != -EROFS) {
    health_.Notice("touch " + root_, Failure("record a use of", path, result).error);
  }
  return !IsGone(result);
}

void Directory::NoteRead(const std::string& path, int change, bool good) {
  std::lock_guard lock(mutex_);
  reads_progressed_ |= change < 0 || reads_in_flight_ == 0;
  reads_in_flight_ += change;
  if (good || probe_path_.empty()) probe_path_ = path;
}

void Directory::GiveUpDirectIo() {
  if (direct_io_.exchange(false)) {
    health_.Notice("direct " + root_, root_ + " does not support direct I/O; using buffered I/O");
  }
}

// The root itself is never created, because a missing root means that its mount is missing.
int Directory::MakeDirectories(const std::string& path) {
  int result = files_.MakeDirectory(path);
  if (IsGone(result) && names::Parent(path).size() > root_.size()) {
    if (int error = MakeDirectories(names::Parent(path))) return error;
    result = files_.MakeDirectory(path);
  }
  if (result == 0) {
    ShareWithGroup(path, 02770);
    ClaimSweep(path);  // A new directory has nothing to sweep.
  }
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

bool Directory::ClaimSweep(const std::string& directory) {
  std::lock_guard lock(mutex_);
  if (Clock::now() >= sweep_again_) {
    swept_.clear();
    sweep_again_ = Clock::now() + names::kAbandonedAfter;
  }
  return swept_.insert(directory).second;
}

// Deletes the temporary files that killed writers left behind. Each directory is swept when this
// process writes to it, at most once an hour, so start-up needs no scan.
void Directory::SweepIfDue(const std::string& directory) {
  if (!ClaimSweep(directory)) return;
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
