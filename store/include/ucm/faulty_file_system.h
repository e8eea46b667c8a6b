// A file system with fault injection, for the C++ and Python tests.
#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <string>

#include "ucm/file_system.h"

namespace ucm {

// Passes every call to the local file system, unless a fault makes it fail, hang or wait.
// Thread-safe.
//
// The operations are "open", "read", "write", "close", "stat", "touch", "chmod", "rename",
// "unlink", "mkdir", "list", "ping", "space" and "revalidate". Three more names select special
// cases: "direct" is a read or write with O_DIRECT, "backdate" is a touch that sets an explicit
// time, and "renamed" is the reply to a rename that has taken effect. An unknown name throws
// std::invalid_argument.
class FaultyFileSystem : public FileSystem {
 public:
  struct Fault {
    // The errno to fail with, or 0.
    int error = 0;
    std::chrono::milliseconds delay{0};
    bool hang = false;  // Calls block until Heal().
  };

  // Replaces the operation's fault. The name "*" stands for every operation.
  void Inject(const std::string& operation, Fault fault);
  // Removes every fault, and wakes the calls that hang.
  void Heal();
  // Returns how many calls of the operation have begun.
  size_t Calls(const std::string& operation);

  int Open(const std::string& path, int flags) override;
  int64_t Read(int fd, std::span<std::byte> into, size_t offset) override;
  int64_t Write(int fd, std::span<const std::byte> from, size_t offset) override;
  int Close(int fd) override;
  int Stat(const std::string& path, FileInfo& info) override;
  int SetTime(const std::string& path, std::optional<int64_t> time_ns) override;
  int Chmod(const std::string& path, unsigned mode) override;
  int Rename(const std::string& from, const std::string& to) override;
  int Unlink(const std::string& path) override;
  int MakeDirectory(const std::string& path) override;
  int List(const std::string& path, std::vector<std::string>& names) override;
  int Ping(const std::string& path) override;
  int Revalidate(const std::string& path) override;
  int Space(const std::string& path, DiskSpace& space) override;

 private:
  // Counts the call and applies its fault. Returns a negated errno, or 0 to let the call through.
  int Enter(const std::string& operation);
  int EnterTransfer(const std::string& operation, int fd);

  const std::shared_ptr<FileSystem> real_ = LocalFileSystem();
  std::mutex mutex_;
  std::condition_variable healed_;

  // Guarded by mutex_:
  std::map<std::string, Fault> faults_;
  std::map<std::string, size_t> calls_;
};

}  // namespace ucm
