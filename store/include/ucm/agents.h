// Runs Mooncake's client in child processes, called agents. Their code is
// ucm_adapt/store/mooncake/agent.py.
//
// Mooncake's client holds the GIL while it connects, installs signal handlers, and cannot cancel a
// call. So it stays out of the engine's process: an agent shares only the store's buffers, and can
// be killed when a call hangs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ucm/remote.h"

namespace ucm {

struct AgentOptions {
  std::string name;  // The cluster's name in messages.
  // The command line of the agent that makes the store's calls to Mooncake.
  std::vector<std::string> caller;
  // The command line of the agent that lends memory to the cluster, or empty for none. It is a
  // separate process, so that killing a hung caller does not lose the blocks in that memory.
  std::vector<std::string> lender;
  std::vector<std::string> environment;  // The environment of both agents, as NAME=value.
  // The caller is killed and restarted if a probe, or any other call, takes longer than its
  // timeout.
  Clock::duration probe_timeout;
  Clock::duration call_timeout;
};

// A Remote that is served by agents. An agent that exits is restarted, until Stop(). Thread-safe.
class Agents : public Remote {
 public:
  // Waits until every agent has connected, and returns "". If `timeout` passes first, returns the
  // reason why an agent is not connected.
  virtual std::string AwaitStart(Clock::duration timeout) = 0;
};

// Returns without waiting for the agents to connect. Throws std::runtime_error.
std::shared_ptr<Agents> StartAgents(const AgentOptions& options);

}  // namespace ucm
