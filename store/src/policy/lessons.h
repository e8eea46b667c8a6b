// Carries a learned policy's life table to and from whoever keeps it across restarts, so that the
// policy itself does no I/O. The table names no block.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "reuse_model.h"
#include "ucm/address.h"

namespace ucm {

// Thread-safe.
class Lessons {
 public:
  // For the policy.
  void Begin(const NamespaceId& ns);
  std::optional<LifeTable> TakeEarlier();
  void Publish(const LifeTable& table);

  // For the keeper. The namespace is that of the first block used.
  std::optional<NamespaceId> Namespace();
  // Returns false, and changes nothing, unless the bytes are a snapshot.
  bool Restore(std::string_view bytes);
  // Empty if nothing has been learned since the last.
  std::string TakeSnapshot();

 private:
  std::mutex mutex_;
  std::optional<NamespaceId> namespace_;
  std::optional<LifeTable> earlier_, latest_;
};

}  // namespace ucm
