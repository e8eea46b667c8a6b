// The block files under one root. Needs no lock, index or coordinator, and is safe on NFS.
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

// Thread-safe. Every method but Weight() does I/O, and may block for ever.
class Directory {
 public:
  Directory(std::string root, bool direct_io, FileSystem& files, const Recency& recency,
            HealthMonitor& health);

  // A block lives in the directory that gives it the greatest weight.
  uint64_t Weight(const Hash& hash) const;

  // Asks the file system something that no client cache can answer.
  Status Probe();
  // With `fresh`, a miss is confirmed with the file server.
  Status Find(const Address& address, bool fresh = false);
  // Reads and verifies a range of parts, at their offsets in `image`, which has room for one page
  // more than the file. Removes the file if it is damaged.
  Status Read(const Address& address, const BlockFile& file, PartRange parts,
              std::span<std::byte> image);
  // Whether the block needs no writing. If it is there, its time is brought up to this one.
  bool TouchIfUsable(const Address& address, int64_t time_ns);
  // Publishes the image under the block's name, whole or not at all.
  Status Write(const Address& address, std::span<const std::byte> image, int64_t time_ns);
  // Returns whether the block is there.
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
  std::set<Address> unreadable_;  // there, but to be replaced by the next write
  int reads_in_flight_ = 0;
  bool reads_progressed_ = false;  // since the last probe
  std::string probe_path_;         // the file that a probe reads when they have not
  std::unordered_set<std::string> swept_;
  Clock::time_point sweep_again_;
};

}  // namespace ucm
