// Reads and writes the block files under one root. Processes share a root without any lock, index
// or coordinator, also on NFS.
#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <unordered_set>

#include "format/block_file.h"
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
  // Reads and verifies the parts, and leaves them at their offsets in `image`. Deletes the file if
  // it is damaged. REQUIRES: `image` is kAlignment bytes larger than the file.
  Status Read(const Address& address, const BlockFile& file, PartRange parts,
              std::span<std::byte> image);
  // Like Touch(), but returns false for a file whose last read failed. So true means that the block
  // needs no write.
  bool TouchIfUsable(const Address& address, int64_t time_ns);
  // Writes the image to a temporary file and renames it, so that readers see the whole block or
  // none of it.
  Status Write(const Address& address, std::span<const std::byte> image, int64_t time_ns);
  // Advances the file's modification time to `time_ns`, and returns whether the block is there.
  bool Touch(const Address& address, int64_t time_ns);

 private:
  int StatBlock(const std::string& path, FileInfo& info);
  bool Exists(const std::string& path);
  int Revalidate(const std::string& path);
  void SetTime(const std::string& path, int64_t time_ns);
  void NoteRead(const std::string& path, int change, bool good);
  template <typename Attempt>
  int64_t WithDirectFallback(Attempt attempt);
  int WriteTemporary(const std::string& path, int flags, std::span<const std::byte> image);
  int MakeDirectories(const std::string& path);
  void ShareWithGroup(const std::string& path, unsigned mode);
  void RemoveOrNotice(const std::string& path);
  void MarkUnreadable(const Address& address);
  bool TakeUnreadable(const Address& address);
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
