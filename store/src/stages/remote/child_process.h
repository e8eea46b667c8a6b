// A child process that exchanges lines of text with us, over several sockets at once.
#pragma once

#include <sys/types.h>

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/owned_fd.h"
#include "ucm/task.h"

namespace ucm {

// Thread-safe. In the child, descriptor 3 is `file`, 4 is its lifeline, and the channels follow.
// Their number is added to the command.
class ChildProcess {
 public:
  // Throws std::system_error.
  ChildProcess(std::vector<std::string> command, const std::vector<std::string>& environment,
               int file, size_t channels);
  ~ChildProcess() { Kill(); }

  // The next line on the lifeline, or nothing once the child has ended. For one thread.
  std::optional<std::string> ReadControlLine();
  // The answer on a free channel, or nothing if the child has ended or `until` has come.
  std::optional<std::string> Request(const std::string& line, Clock::time_point until);
  // Closes our side of every socket, which tells the child to end.
  void ShutDownSockets();
  // Kill(), without the wait.
  void SendKill();
  // Returns once the child is gone.
  void Kill();

 private:
  bool Running();

  std::vector<OwnedFd> sockets_;  // the lifeline first
  std::mutex mutex_;
  std::vector<int> free_channels_;
  pid_t pid_ = 0;  // until it is reaped
};

}  // namespace ucm
