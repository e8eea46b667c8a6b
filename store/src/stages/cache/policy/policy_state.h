// Passes the learned policy's life table to and from the Python thread that persists it across
// restarts, so that the policy itself does no I/O. The table holds only counts, and names no block.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "stages/cache/policy/reuse_model.h"

namespace ucm {

// Thread-safe.
class PolicyState {
 public:
  // Methods for the policy. TakeRestored() returns the table from Restore() once, and otherwise
  // null.
  std::unique_ptr<LifeTable> TakeRestored();
  void Publish(const LifeTable& table);

  // Methods for the thread that persists the state. Restore() returns false, and changes nothing,
  // unless the bytes are a valid snapshot.
  bool Restore(std::string_view bytes);
  // Returns the bytes to persist, or "" if no table has been published since the last call.
  std::string TakeSnapshot();

 private:
  std::mutex mutex_;

  // Guarded by mutex_:
  std::unique_ptr<LifeTable> restored_;
  std::optional<LifeTable> latest_;
};

}  // namespace ucm
