// Detects that a root's mount has gone, so that the store does not write to the disk beneath the
// mount point.
#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ucm/file_system.h"

namespace ucm {

// Remembers the mount points that existed when it was created. The root counts as mounted while
// each of those on the root's path still has something mounted on it. That need not be the same
// file system, because a remount often changes the device number. No descriptor stays open between
// calls, so `umount` works. Thread-safe.
class Mount {
 public:
  // Returns the root's Mount, which is the same object for as long as anyone in the process holds
  // it. This call reads only the kernel's mount table, so it returns at once even on a stuck mount.
  // Throws std::runtime_error if that table cannot be read.
  static std::shared_ptr<Mount> Of(const std::string& root);

  // Runs `call` with a /proc path for the root, which keeps referring to the same directory even if
  // it is unmounted meanwhile. Returns the result of `call`, or kUnmounted, or another negated
  // errno. May block.
  int WithRoot(const std::function<int(const std::string& root)>& call);
  // Returns an O_PATH descriptor of the root, which the caller must close, or the same errors as
  // WithRoot().
  int Open();

  const std::string& root() const { return root_; }

 private:
  using Identity = std::pair<dev_t, ino_t>;

  explicit Mount(std::string root);
  int Check(int fd);

  const std::string root_;
  const std::vector<std::string> mount_points_;  // As they were at construction.
  std::mutex mutex_;

  // Guarded by mutex_:
  std::optional<Identity> last_verified_;  // The directory that last passed Check().
};

// Wraps `files` so that any call which would list or change the disk beneath an unmounted root
// fails with kUnmounted. Lookups and reads are not checked, because they do no harm there and their
// speed matters.
std::shared_ptr<FileSystem> OnlyWhileMounted(std::shared_ptr<FileSystem> files,
                                             const std::vector<std::string>& roots);

}  // namespace ucm
