#include "stages/posix/capacity/shared_directory.h"

#include <fcntl.h>

#include <algorithm>
#include <tuple>

#include "format/crc32c.h"

namespace ucm::capacity {

// Hosts may mount a single root at different paths, so its directory has a fixed name. A list of
// roots is the same on every host, and another list that overlaps it needs its own collector.
SharedDirectory::SharedDirectory(std::vector<std::string> roots, FileSystem& files)
    : files_(files) {
  std::ranges::sort(roots);
  path_ = roots.front() + "/ucm-adapt-collector";
  if (roots.size() == 1) return;
  std::string list;
  for (const std::string& root : roots) list += root + "\n";
  path_ += "-" + std::to_string(Crc32c(std::as_bytes(std::span(list))));
}

// A mode that cannot be set is not reported here, because the first save reports the same.
int SharedDirectory::Create(const std::string& path) const {
  constexpr int kFlags = O_WRONLY | O_CREAT | O_EXCL;
  int fd = files_.Open(path, kFlags);
  if (IsGone(fd)) {
    for (const std::string& directory : {path_, tallies()}) {
      const int result = files_.MakeDirectory(directory);
      if (result < 0 && result != -EEXIST) return result;
      if (result == 0) std::ignore = files_.Chmod(directory, 02770);
    }
    fd = files_.Open(path, kFlags);
  }
  if (fd >= 0) std::ignore = files_.Chmod(path, 0660);
  return fd;
}

}  // namespace ucm::capacity
