// Carries a learned policy's life table to and from whoever keeps it across restarts, so that the
// policy itself does no I/O. The table names no block.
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
  // For the policy.
  std::unique_ptr<LifeTable> TakeRestored();
  void Publish(const LifeTable& table);

  // For the keeper.
  // Returns false, and changes nothing, unless the bytes are a snapshot.
  bool Restore(std::string_view bytes);
  // Empty if nothing has been learned since the last.
  std::string TakeSnapshot();

 private:
  std::mutex mutex_;
  std::unique_ptr<LifeTable> restored_;
  std::optional<LifeTable> latest_;
};

}  // namespace ucm
