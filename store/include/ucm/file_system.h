// Every file operation of the store, so that tests can fail or delay any of them.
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
  int64_t changed_ns = 0;  // since the epoch
  size_t size = 0;
  bool regular = false;
};

// Thread-safe. Each call returns a negated errno on failure, and may block for ever.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  // Returns a descriptor. A created file is private to its owner.
  virtual int Open(const std::string& path, int flags) = 0;
  // Both return the number of bytes moved, which may be short.
  virtual int64_t Read(int fd, std::span<std::byte> into, size_t offset) = 0;
  virtual int64_t Write(int fd, std::span<const std::byte> from, size_t offset) = 0;
  virtual int Close(int fd) = 0;
  virtual int Stat(const std::string& path, FileInfo& info) = 0;
  // Only a file's owner may set a time; anyone who may write to it can pass none, for now.
  virtual int SetTime(const std::string& path, std::optional<int64_t> time_ns) = 0;
  virtual int Chmod(const std::string& path, unsigned mode) = 0;
  virtual int Rename(const std::string& from, const std::string& to) = 0;
  virtual int Unlink(const std::string& path) = 0;
  virtual int MakeDirectory(const std::string& path) = 0;
  virtual int List(const std::string& path, std::vector<std::string>& names) = 0;
  // A call that a network file system cannot answer from its client's cache.
  virtual int Ping(const std::string& path) = 0;
  // Has a client that remembers "not found" for this name ask its server again. Fails if the
  // name's directory cannot be opened.
  virtual int Revalidate(const std::string& path) = 0;
};

std::shared_ptr<FileSystem> LocalFileSystem();

// The result for a directory whose mount has gone, so that its path leads to the disk beneath.
inline constexpr int kUnmounted = -ENOMEDIUM;

int64_t WallTimeNs();
// Whether a result means that there is no such file. NFS calls one that was removed stale.
bool IsGone(int64_t result);
std::string ErrorText(int64_t result);
Status Failure(std::string_view action, const std::string& path, int64_t result);

}  // namespace ucm
