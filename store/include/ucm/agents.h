// Mooncake's client, kept in processes of its own. ucm_adapt/store/mooncake/agent.py is their code.
//
// That client holds the GIL while it connects, installs signal handlers, and cannot take back a
// call. A process that shares only our buffers can be killed instead.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ucm/remote.h"

namespace ucm {

struct AgentOptions {
  std::string name;                 // of the cluster, in messages
  std::vector<std::string> caller;  // the command of the agent that makes our calls
  // And of the one that lends memory, if any. It is apart so that no block dies with a call.
  std::vector<std::string> lender;
  std::vector<std::string> environment;  // of both, as NAME=value
  // The caller is replaced if it takes longer than these.
  Clock::duration probe_timeout;
  Clock::duration call_timeout;
};

// An agent that ends is started again, until Stop().
class Agents : public Remote {
 public:
  // Returns what is still wrong after that long, or else nothing, once every agent has connected.
  virtual std::string AwaitStart(Clock::duration timeout) = 0;
};

std::shared_ptr<Agents> StartAgents(const AgentOptions& options);

}  // namespace ucm
