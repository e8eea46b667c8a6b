// A child process that exchanges lines of text with the store, over several sockets at once.
#pragma once

#include <sys/types.h>

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/owned_fd.h"
#include "ucm/task.h"

namespace ucm {

// In the child, descriptor 3 is `file`, descriptor 4 is the control socket, and the request
// channels follow. The number of channels is appended to the command line. Thread-safe.
class ChildProcess {
 public:
  // Throws std::system_error.
  ChildProcess(std::vector<std::string> command, const std::vector<std::string>& environment,
               int file, size_t channels);
  ~ChildProcess() { Kill(); }

  // Waits for the next line on the control socket. Returns nothing once the child has exited. Only
  // one thread may call this.
  std::optional<std::string> ReadControlLine();
  // Sends `line` on a free channel, and returns the response. Returns nothing if no channel is
  // free, the child has exited, or the time `until` has come.
  std::optional<std::string> Request(const std::string& line, Clock::time_point until);
  // Shuts down the sending side of every socket, which tells the child to exit.
  void ShutDownSockets();
  // Sends SIGKILL, without waiting.
  void SendKill();
  // Sends SIGKILL, and waits until the child has exited.
  void Kill();

 private:
  // Requires mutex_.
  bool Running();

  std::vector<OwnedFd> sockets_;  // The control socket comes first.
  std::mutex mutex_;

  // Guarded by mutex_:
  std::vector<int> free_channels_;
  pid_t pid_ = 0;  // Zero once the child has been reaped.
};

}  // namespace ucm
