#include "stages/posix/open_file.h"

#include <fcntl.h>
#include <sys/random.h>

#include <system_error>
#include <utility>

#include "format/alignment.h"
#include "format/names.h"

namespace ucm {
namespace {

// The name is random, because process ids collide between containers.
std::string TemporaryPathBeside(const std::string& path) {
  std::array<uint8_t, names::kRandomBytes> random;
  if (getrandom(random.data(), random.size(), 0) < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path);
  }
  return names::Parent(path) + "/" + std::string(names::kTemporaryPrefix) + names::Hex(random);
}

}  // namespace

// Some mounts refuse O_DIRECT when a file is opened, and others only at a read or write.
template <typename Open, typename Transfer>
int64_t OpenFile::WithDirectFallback(Open open, Transfer transfer) {
  const auto attempt = [&]() -> int64_t {
    if (fd_ < 0) fd_ = open(direct_ ? O_DIRECT : 0);
    return fd_ < 0 ? fd_ : transfer();
  };
  if (fd_ < 0) direct_ = directory_.direct_io_;
  int64_t result = attempt();
  if (!direct_ || (result != -EINVAL && result != -EOPNOTSUPP)) return result;
  CloseDescriptor();
  direct_ = false;
  result = attempt();
  if (result >= 0) directory_.GiveUpDirectIo();
  return result;
}

int OpenFile::CloseDescriptor() {
  return fd_ < 0 ? 0 : directory_.files_.Close(std::exchange(fd_, -EBADF));
}

StoredFile::StoredFile(Directory& directory, const Address& address)
    : OpenFile(directory, names::BlockPath(directory.root_, address)), address_(address) {}

Status StoredFile::Read(std::span<std::byte> into, size_t offset, size_t enough, size_t& filled) {
  if (filled >= enough) return {};
  if (FileInfo info;
      fd_ < 0 && directory_.recency_.Expires() && IsGone(directory_.StatBlock(path_, info))) {
    return {Outcome::kMissing};
  }
  FileSystem& files = directory_.files_;
  const auto open = [&](int flags) { return files.Open(path_, O_RDONLY | flags); };
  directory_.NoteRead(path_, +1, false);
  const int64_t result = WithDirectFallback(open, [&]() -> int64_t {
    // Direct I/O cannot continue from an unaligned offset, such as the end of a truncated file.
    while (filled < enough && (filled % kAlignment == 0 || !direct_)) {
      const int64_t count = files.Read(fd_, into.subspan(filled), offset + filled);
      if (count <= 0) return count;
      filled += count;
    }
    return 0;
  });
  directory_.NoteRead(path_, -1, result == 0 && filled > 0);

  // Only I/O errors count against health, because a file's contents say nothing about the mount.
  unreported_ = result < 0 && !IsGone(result) ? Failure("read", path_, result) : Status{};
  if (IsGone(result)) return {Outcome::kMissing};
  if (result < 0) directory_.MarkUnreadable(address_);
  return *unreported_;
}

void StoredFile::Close() {
  CloseDescriptor();
  if (unreported_) directory_.health_.Record(HealthMonitor::kRead, *unreported_);
  unreported_.reset();
}

Status StoredFile::Reject(Status status) {
  Close();
  if (status.outcome == Outcome::kDamaged) directory_.RemoveOrNotice(path_);
  if (!status.error.empty()) status.error = "cannot use " + path_ + ": " + status.error;
  return status;
}

NewFile::NewFile(Directory& directory, const Address& address)
    : OpenFile(directory, TemporaryPathBeside(names::BlockPath(directory.root_, address))),
      final_path_(names::BlockPath(directory.root_, address)) {}

NewFile::~NewFile() {
  CloseDescriptor();
  if (may_exist_ && directory_.Exists(path_)) directory_.RemoveOrNotice(path_);
  directory_.SweepIfDue(names::Parent(path_));
}

Status NewFile::Write(size_t offset, std::span<const std::byte> bytes) {
  const int64_t result =
      WithDirectFallback(std::bind_front(&NewFile::Open, this), [&]() -> int64_t {
        for (size_t written = 0; written < bytes.size();) {
          const int64_t count =
              directory_.files_.Write(fd_, bytes.subspan(written), offset + written);
          if (count <= 0) return count < 0 ? count : -EIO;
          written += count;
        }
        return 0;
      });
  if (result < 0) return Failure("write", final_path_, result);
  size_ = std::max(size_, offset + bytes.size());
  return {};
}

// The file is not fsynced. If a power cut leaves it incomplete, it fails its checksums and counts
// as damaged.
Status NewFile::Commit(int64_t time_ns) {
  // NFS reports a failed write only when the file is closed.
  if (const int error = CloseDescriptor()) return Failure("write", final_path_, error);
  directory_.ShareWithGroup(path_, 0660);
  may_exist_ = false;
  if (const int error = directory_.files_.Rename(path_, final_path_); error < 0) {
    directory_.RemoveOrNotice(path_);
    // On NFS, a retransmitted rename reports an error although the first attempt succeeded.
    if (FileInfo info; directory_.files_.Stat(final_path_, info) < 0 || info.size < size_) {
      return Failure("write", final_path_, error);
    }
  }
  // The time is set after the rename, because an old time would make the temporary file look
  // abandoned.
  directory_.SetTime(final_path_, time_ns);
  return {};
}

int NewFile::Open(int flags) {
  // An open that rejects O_DIRECT has already created the file, so only the first is exclusive.
  flags |= O_WRONLY | (size_ > 0 ? 0 : O_CREAT) | (may_exist_ ? 0 : O_EXCL);
  may_exist_ = true;
  const int fd = directory_.files_.Open(path_, flags);
  if (!IsGone(fd) || size_ > 0) return fd;
  if (int error = directory_.MakeDirectories(names::Parent(path_))) return error;
  return directory_.files_.Open(path_, flags);
}

}  // namespace ucm
