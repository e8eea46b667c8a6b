#include "ucm/faulty_file_system.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string_view>
#include <thread>

namespace ucm {
namespace {

constexpr std::array<std::string_view, 17> kOperations = {
    "open", "read", "write",  "close",   "stat",  "chmod",    "rename",     "unlink", "mkdir",
    "list", "ping", "direct", "renamed", "touch", "backdate", "revalidate", "space"};

void Validate(const std::string& operation) {
  if (std::ranges::count(kOperations, operation) == 0) {
    throw std::invalid_argument("no file operation is called " + operation);
  }
}

}  // namespace

void FaultyFileSystem::Inject(const std::string& operation, Fault fault) {
  std::lock_guard lock(mutex_);
  if (operation == "*") {
    for (std::string_view each : kOperations) faults_[std::string(each)] = fault;
  } else {
    Validate(operation);
    faults_[operation] = fault;
  }
  healed_.notify_all();
}

void FaultyFileSystem::Heal() { Inject("*", {}); }

size_t FaultyFileSystem::Calls(const std::string& operation) {
  Validate(operation);
  std::lock_guard lock(mutex_);
  return calls_[operation];
}

int FaultyFileSystem::Enter(const std::string& operation) {
  std::unique_lock lock(mutex_);
  ++calls_[operation];
  healed_.wait(lock, [&] { return !faults_[operation].hang; });
  const Fault fault = faults_[operation];
  lock.unlock();
  std::this_thread::sleep_for(fault.delay);
  return -fault.error;
}

int FaultyFileSystem::EnterTransfer(const std::string& operation, int fd) {
  if (int error = Enter(operation)) return error;
  return fcntl(fd, F_GETFL) & O_DIRECT ? Enter("direct") : 0;
}

int FaultyFileSystem::Open(const std::string& path, int flags) {
  if (int error = Enter("open")) return error;
  return real_->Open(path, flags);
}

int64_t FaultyFileSystem::Read(int fd, std::span<std::byte> into, size_t offset) {
  if (int error = EnterTransfer("read", fd)) return error;
  return real_->Read(fd, into, offset);
}

int64_t FaultyFileSystem::Write(int fd, std::span<const std::byte> from, size_t offset) {
  if (int error = EnterTransfer("write", fd)) return error;
  return real_->Write(fd, from, offset);
}

int FaultyFileSystem::Close(int fd) {
  const int error = Enter("close");
  const int result = real_->Close(fd);
  return error ? error : result;
}

int FaultyFileSystem::Stat(const std::string& path, FileInfo& info) {
  if (int error = Enter("stat")) return error;
  return real_->Stat(path, info);
}

int FaultyFileSystem::SetTime(const std::string& path, std::optional<int64_t> time_ns) {
  if (int error = Enter("touch")) return error;
  if (int error = time_ns ? Enter("backdate") : 0) return error;
  return real_->SetTime(path, time_ns);
}

int FaultyFileSystem::Chmod(const std::string& path, unsigned mode) {
  if (int error = Enter("chmod")) return error;
  return real_->Chmod(path, mode);
}

int FaultyFileSystem::Rename(const std::string& from, const std::string& to) {
  if (int error = Enter("rename")) return error;
  if (int error = real_->Rename(from, to)) return error;
  return Enter("renamed");
}

int FaultyFileSystem::Unlink(const std::string& path) {
  if (int error = Enter("unlink")) return error;
  return real_->Unlink(path);
}

int FaultyFileSystem::MakeDirectory(const std::string& path) {
  if (int error = Enter("mkdir")) return error;
  return real_->MakeDirectory(path);
}

int FaultyFileSystem::List(const std::string& path, std::vector<std::string>& names) {
  if (int error = Enter("list")) return error;
  return real_->List(path, names);
}

int FaultyFileSystem::Ping(const std::string& path) {
  if (int error = Enter("ping")) return error;
  return real_->Ping(path);
}

int FaultyFileSystem::Revalidate(const std::string& path) {
  if (int error = Enter("revalidate")) return error;
  return real_->Revalidate(path);
}

int FaultyFileSystem::Space(const std::string& path, DiskSpace& space) {
  if (int error = Enter("space")) return error;
  return real_->Space(path, space);
}

}  // namespace ucm
