// The stored files under one root, which open_file.h reads and writes. Processes share a root
// without any lock, index or coordinator, also on NFS.
#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <string>
#include <unordered_set>

#include "stages/health_monitor.h"
#include "stages/recency.h"
#include "ucm/file_system.h"

namespace ucm {

// Thread-safe. Every method but Weight() does I/O, and may block for ever on a stuck mount.
class Directory {
 public:
  Directory(std::string root, bool direct_io, FileSystem& files, const Recency& recency,
            HealthMonitor& health);

  // Rendezvous hashing: a block is stored in the root that gives its hash the greatest weight.
  uint64_t Weight(const Hash& hash) const;

  // Checks that the file server answers, with a call that no client cache can serve.
  Status Probe();
  // With `fresh`, a miss is confirmed with the file server.
  Status Find(const Address& address, bool fresh = false);
  // Like Touch(), but returns false for a file whose last read failed, which needs a new write.
  bool TouchIfUsable(const Address& address, int64_t time_ns);
  // Advances the file's modification time to `time_ns`, and returns whether the file is there.
  bool Touch(const Address& address, int64_t time_ns);

 private:
  friend class OpenFile;
  friend class StoredFile;
  friend class NewFile;

  int StatBlock(const std::string& path, FileInfo& info);
  bool Exists(const std::string& path);
  int Revalidate(const std::string& path);
  bool SetTime(const std::string& path, int64_t time_ns);
  void NoteRead(const std::string& path, int change, bool good);
  void GiveUpDirectIo();
  int MakeDirectories(const std::string& path);
  void ShareWithGroup(const std::string& path, unsigned mode);
  void RemoveOrNotice(const std::string& path);
  void MarkUnreadable(const Address& address);
  bool TakeUnreadable(const Address& address);
  bool ClaimSweep(const std::string& directory);
  void SweepIfDue(const std::string& directory);

  const std::string root_;
  const uint64_t seed_;
  FileSystem& files_;
  const Recency& recency_;
  HealthMonitor& health_;
  std::atomic<bool> direct_io_;
  std::mutex mutex_;

  // Guarded by mutex_:
  // Files that exist but failed to read. The next save of such a block replaces its file.
  std::set<Address> unreadable_;
  int reads_in_flight_ = 0;
  bool reads_progressed_ = false;  // Whether reads have made progress since the last probe.
  std::string probe_path_;         // The file that a probe reads if they have not.
  // The directories that have been cleared of abandoned temporary files, until `sweep_again_`.
  std::unordered_set<std::string> swept_;
  Clock::time_point sweep_again_;
};

}  // namespace ucm
