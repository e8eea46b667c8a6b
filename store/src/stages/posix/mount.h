// Tells a directory on a mount from the one that has its path once the mount has gone.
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

// A directory is in place while something is mounted wherever something was, on the way to it, when
// it was first named. It need not be the same file system: one that is mounted again often has
// another device number. Nothing is held open between calls, so `umount` works. Thread-safe.
class Mount {
 public:
  // The same object for as long as anyone in the process holds it. It reads only the kernel's table
  // of mounts, so it returns at once on a stuck one. Throws std::runtime_error without that table.
  static std::shared_ptr<Mount> Of(const std::string& root);

  // Runs `call` with a name for the root that goes on meaning this very directory, even if it is
  // unmounted meanwhile. Returns its result, or kUnmounted, or another negated errno. May block.
  int WithRoot(const std::function<int(const std::string& root)>& call);
  // The same name, as a descriptor that the caller closes, or the same errors.
  int Open();

  const std::string& root() const { return root_; }

 private:
  using Identity = std::pair<dev_t, ino_t>;

  explicit Mount(std::string root);
  int Check(int fd);

  const std::string root_;
  const std::vector<std::string> mount_points_;  // at the start
  std::mutex mutex_;
  std::optional<Identity> last_verified_;  // the directory that was last found to be so
};

// Fails with kUnmounted whatever would list or change the disk beneath one of the roots. Lookups
// and reads pass unchecked, since they harm nothing there, and their speed matters.
std::shared_ptr<FileSystem> OnlyWhileMounted(std::shared_ptr<FileSystem> files,
                                             const std::vector<std::string>& roots);

}  // namespace ucm
