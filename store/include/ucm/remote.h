// Values by key, in another process's care. Tests replace it.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "ucm/task.h"

namespace ucm {

// Thread-safe.
class Remote {
 public:
  // Finding a value, or getting it, counts as a use. Putting never replaces one.
  enum class Call { kProbe, kFind, kGet, kPut, kRemove };

  struct Item {
    std::string key;
    std::span<std::byte> bytes{};  // of a get or put, within registered pages
  };

  struct Result {
    Status status;    // kOk, kMissing, kFailed, or kDropped in an outage
    size_t size = 0;  // of the value that a get found; one that does not fit is not read
  };

  // The most threads that may be in Run() at once.
  static constexpr size_t kCallers = 14;

  virtual ~Remote() = default;

  // Makes fresh pages fit for items' bytes, for as long as they stay mapped. Can throw.
  virtual void Register(std::span<std::byte> pages) = 0;
  // Has a result for each item within a bounded time, and then nothing is left in flight.
  virtual std::vector<Result> Run(Call call, const std::vector<Item>& items) = 0;
  // Why calls are being dropped, or empty. Does not wait.
  virtual std::string Outage() = 0;
  // As a stage's.
  virtual std::vector<std::string> TakeNotices() = 0;
  // Ends the calls that are running, and drops all later ones.
  virtual void Stop() = 0;
};

}  // namespace ucm
