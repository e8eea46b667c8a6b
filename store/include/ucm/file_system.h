// The interface for all of the store's file operations, so that tests can fail or delay any of
// them.
#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ucm/task.h"

namespace ucm {

struct FileInfo {
  int64_t changed_ns = 0;  // The modification time, since the epoch.
  size_t size = 0;
  bool regular = false;
};

// What is left on a file system for a user without privileges. A figure that the file system does
// not keep is empty.
struct DiskSpace {
  uint64_t device = 0;  // Equal for paths on one file system.
  std::optional<uint64_t> free_bytes, free_files;
};

// Thread-safe. Each method returns a negated errno on failure. On a stuck mount, any method may
// block for ever.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  // Returns a file descriptor. A file that this call creates has mode 0600.
  virtual int Open(const std::string& path, int flags) = 0;
  // Read() and Write() return the number of bytes moved, which may be fewer than were asked for.
  virtual int64_t Read(int fd, std::span<std::byte> into, size_t offset) = 0;
  virtual int64_t Write(int fd, std::span<const std::byte> from, size_t offset) = 0;
  virtual int Close(int fd) = 0;
  virtual int Stat(const std::string& path, FileInfo& info) = 0;
  // Sets the access and modification times, to the present if `time_ns` is empty. Only the file's
  // owner may set an explicit time, but anyone with write access may set the present.
  virtual int SetTime(const std::string& path, std::optional<int64_t> time_ns) = 0;
  virtual int Chmod(const std::string& path, unsigned mode) = 0;
  virtual int Rename(const std::string& from, const std::string& to) = 0;
  virtual int Unlink(const std::string& path) = 0;
  virtual int MakeDirectory(const std::string& path) = 0;
  virtual int List(const std::string& path, std::vector<std::string>& names) = 0;
  // Makes a call that a network file system has to send to its server, and cannot answer from the
  // client's cache.
  virtual int Ping(const std::string& path) = 0;
  // Makes the client forget a cached "not found" for `path`, so that the next lookup asks the
  // server. Fails if the parent directory cannot be opened.
  virtual int Revalidate(const std::string& path) = 0;
  virtual int Space(const std::string& path, DiskSpace& space) = 0;
};

std::shared_ptr<FileSystem> LocalFileSystem();

// The error for a directory whose mount has gone, so that its path now leads to the disk beneath
// the mount point.
inline constexpr int kUnmounted = -ENOMEDIUM;

// Returns the nanoseconds since the epoch, on the clock that file times use.
int64_t WallTimeNs();
// Returns whether `result` means that the file does not exist. NFS reports a removed file as
// ESTALE.
bool IsGone(int64_t result);
std::string ErrorText(int64_t result);
// Returns kFailed, with the message "cannot ACTION PATH: CAUSE" and the errno.
Status Failure(std::string_view action, const std::string& path, int64_t result);

}  // namespace ucm
