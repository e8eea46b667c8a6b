#include "stages/remote/child_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <thread>

namespace ucm {
namespace {

constexpr int kFirstFd = 3;

std::vector<char*> Pointers(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  for (const std::string& each : strings) pointers.push_back(const_cast<char*>(each.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// The child gets its own process group, so that it survives a Ctrl-C and still serves the engine
// while that drains.
pid_t Spawn(const std::vector<char*>& arguments, const std::vector<char*>& environment,
            const std::vector<OwnedFd>& inherited) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int target = kFirstFd; const OwnedFd& fd : inherited) {
    posix_spawn_file_actions_adddup2(&actions, fd.get(), target++);
  }
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
  pid_t pid;
  const int error =
      posix_spawn(&pid, arguments[0], &actions, &attributes, arguments.data(), environment.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error) throw std::system_error(error, std::generic_category(), arguments[0]);
  return pid;
}

bool Ready(int socket, short event, Clock::time_point until) {
  for (pollfd watched{socket, event, 0}; Clock::now() < until;) {
    if (poll(&watched, 1, kRecheck.count() * 10) > 0) return true;
  }
  return false;
}

bool Send(int socket, std::string_view text, Clock::time_point until) {
  while (!text.empty() && Ready(socket, POLLOUT, until)) {
    const ssize_t count = send(socket, text.data(), text.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count < 0 && errno != EAGAIN) return false;
    text.remove_prefix(std::max<ssize_t>(count, 0));
  }
  return text.empty();
}

// Reads one line. The child sends nothing after a line until the store has acted on it, so no bytes
// are left over.
std::optional<std::string> Receive(int socket, Clock::time_point until) {
  std::string line;
  for (char chunk[4096]; !line.ends_with('\n');) {
    const ssize_t count = Ready(socket, POLLIN, until) ? read(socket, chunk, sizeof chunk) : 0;
    if (count <= 0) return std::nullopt;
    line.append(chunk, count);
  }
  line.pop_back();
  return line;
}

}  // namespace

ChildProcess::ChildProcess(std::vector<std::string> command,
                           const std::vector<std::string>& environment, int file, size_t channels) {
  // The descriptors are duplicated above the numbers that they get in the child, so that no dup2()
  // overwrites another's source.
  std::vector<OwnedFd> inherited;
  const auto pass_on = [&](int fd) {
    inherited.emplace_back(fcntl(fd, F_DUPFD_CLOEXEC, kFirstFd + 2 + channels), "fcntl");
  };
  pass_on(file);
  for (size_t i = 0; i <= channels; ++i) {
    int ends[2] = {-1, -1};
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
    sockets_.emplace_back(ends[0], "socketpair");
    pass_on(OwnedFd(ends[1], "socketpair").get());
    if (i > 0) free_channels_.push_back(ends[0]);
  }
  command.push_back(std::to_string(channels));
  pid_ = Spawn(Pointers(command), Pointers(environment), inherited);
}

std::optional<std::string> ChildProcess::ReadControlLine() {
  return Receive(sockets_[0].get(), Clock::time_point::max());
}

std::optional<std::string> ChildProcess::Request(const std::string& line, Clock::time_point until) {
  std::unique_lock lock(mutex_);
  if (free_channels_.empty()) return std::nullopt;
  const int channel = free_channels_.back();
  free_channels_.pop_back();
  lock.unlock();
  auto answer = Send(channel, line + '\n', until) ? Receive(channel, until) : std::nullopt;
  lock.lock();
  if (answer)
    // A channel without a response is never reused, or a late response would answer the next
    // request.
    free_channels_.push_back(channel);
  return answer;
}

void ChildProcess::ShutDownSockets() {
  for (const OwnedFd& socket : sockets_) shutdown(socket.get(), SHUT_WR);
}

void ChildProcess::SendKill() {
  std::lock_guard lock(mutex_);
  if (Running()) kill(pid_, SIGKILL);
}

void ChildProcess::Kill() {
  SendKill();
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    std::lock_guard lock(mutex_);
    if (!Running()) return;
  }
}

// The host program may have reaped the child. Its process id may then be reused, and must not be
// signalled.
bool ChildProcess::Running() {
  if (pid_ != 0 && waitpid(pid_, nullptr, WNOHANG) != 0) pid_ = 0;
  return pid_ != 0;
}

}  // namespace ucm
