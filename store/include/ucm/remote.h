// The interface to a remote key-value store. Agents implements it for Mooncake, and the tests have
// a fake.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "ucm/task.h"

namespace ucm {

// Every method is thread-safe.
class Remote {
 public:
  // kFind and kGet count as a use of the value, for the remote's own eviction. kPut never replaces
  // a value that exists.
  enum class Call { kProbe, kFind, kGet, kPut, kRemove, kSize };

  struct Item {
    std::string key;
    // The buffer of a kGet or kPut. It must lie within pages that were passed to Register().
    std::span<std::byte> bytes{};
  };

  struct Result {
    // The outcome is kOk, kMissing or kFailed, or kDropped during an outage.
    Status status;
    // The size of the value that a kGet or kSize found. A value that is larger than the buffer is
    // not read.
    size_t size = 0;
  };

  // At most this many threads may be inside Run() at once.
  static constexpr size_t kCallers = 14;

  virtual ~Remote() = default;

  // Lets items use these pages as their buffers, for as long as the pages stay mapped. REQUIRES:
  // the pages hold no data yet. May throw.
  virtual void Register(std::span<std::byte> pages) = 0;
  // Returns one result for each item, within a bounded time. Once it has returned, the remote no
  // longer touches the items' buffers.
  virtual std::vector<Result> Run(Call call, const std::vector<Item>& items) = 0;
  // Returns the reason why calls are being dropped, or "" if they are not. It never waits.
  virtual std::string Outage() = 0;
  // Returns the warnings for the operator that belong to no task. Each is returned once.
  virtual std::vector<std::string> TakeNotices() = 0;
  // Ends the calls that are running, and drops all later ones.
  virtual void Stop() = 0;
};

}  // namespace ucm
