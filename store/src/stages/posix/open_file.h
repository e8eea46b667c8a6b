// A stored file that is being read, and a new file that is being written, in one Directory.
#pragma once

#include <cerrno>
#include <optional>
#include <span>
#include <string>

#include "stages/posix/directory.h"

namespace ucm {

// A file that is opened at its first use, with direct I/O unless the mount refuses that. Not
// thread-safe. Every method and the destructor may block for ever on a stuck mount.
class OpenFile {
 public:
  OpenFile(const OpenFile&) = delete;

 protected:
  OpenFile(Directory& directory, std::string path)
      : directory_(directory), path_(std::move(path)) {}
  ~OpenFile() { CloseDescriptor(); }

  // Runs `transfer` on the open file, and again on a buffered one if the mount refuses direct I/O.
  // `open` takes O_DIRECT or zero. Both return a negated errno on failure, and so does this.
  template <typename Open, typename Transfer>
  int64_t WithDirectFallback(Open open, Transfer transfer);
  int CloseDescriptor();

  Directory& directory_;
  const std::string path_;
  int fd_ = -EBADF;
  bool direct_ = false;
};

class StoredFile : private OpenFile {
 public:
  StoredFile(Directory& directory, const Address& address);
  ~StoredFile() { Close(); }

  // `into` is for the file's bytes from `offset` on, and has the first `filled` of them. Asks for
  // the rest, but stops once it has `enough` or the file ends. Returns kOk, kMissing or kFailed.
  Status Read(std::span<std::byte> into, size_t offset, size_t enough, size_t& filled);
  // Closes the file, and reports to health how its reads went.
  void Close();
  // Closes the file, which has failed a check with `status`, and deletes it if it is damaged.
  // Returns the status with the file's path in its message.
  Status Reject(Status status);

 private:
  const Address address_;
  std::optional<Status> unreported_;
};

// The file has a temporary name until Commit(), so that readers see all of it or none. Without that
// call, the destructor deletes it.
class NewFile : private OpenFile {
 public:
  NewFile(Directory& directory, const Address& address);
  ~NewFile();

  Status Write(size_t offset, std::span<const std::byte> bytes);
  // Replaces any file that the chunk has, and sets the modification time.
  Status Commit(int64_t time_ns);

 private:
  int Open(int flags);

  const std::string final_path_;
  bool may_exist_ = false;
  size_t size_ = 0;
};

}  // namespace ucm
