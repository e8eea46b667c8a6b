// The directory in which the processes of one store keep the lease and their tallies.
#pragma once

#include <string>
#include <vector>

#include "ucm/file_system.h"

namespace ucm::capacity {

// Thread-safe.
class SharedDirectory {
 public:
  SharedDirectory(std::vector<std::string> roots, FileSystem& files);

  FileSystem& files() const { return files_; }
  std::string lease() const { return path_ + "/lease"; }
  std::string tallies() const { return path_ + "/tallies"; }

  // Creates a file that the group may write, with any directories that it needs below the root.
  // Returns a descriptor for writing, or a negated errno, which is -EEXIST if the file exists.
  int Create(const std::string& path) const;

 private:
  FileSystem& files_;
  std::string path_;
};

}  // namespace ucm::capacity
