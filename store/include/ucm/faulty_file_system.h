// A file system that fails, hangs or dawdles on request, for tests at every level.
#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <string>

#include "ucm/file_system.h"

namespace ucm {

// Operations are named "open", "read", "write", "close", "stat", "touch", "chmod", "rename",
// "unlink", "mkdir", "list" and "ping"; "*" names all. "direct" names reads and writes with
// O_DIRECT, "backdate" a touch with a time, and "renamed" the reply to a rename that took effect.
// Another name throws std::invalid_argument.
class FaultyFileSystem final : public FileSystem {
 public:
  struct Fault {
    int error = 0;
    std::chrono::milliseconds delay{0};
    bool hang = false;  // until Heal()
  };

  void Inject(const std::string& operation, Fault fault);
  void Heal();
  // How many calls have begun.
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

 private:
  // Counts and delays the call. Returns its negated error, or 0 to let it through.
  int Enter(const std::string& operation);
  int EnterTransfer(const std::string& operation, int fd);

  const std::shared_ptr<FileSystem> real_ = LocalFileSystem();
  std::mutex mutex_;
  std::condition_variable healed_;
  std::map<std::string, Fault> faults_;
  std::map<std::string, size_t> calls_;
};

}  // namespace ucm
