// Tracks which of the store's buffers are pinned. Buffers are pinned piece by piece, and pinning
// may stop before their end.
#pragma once

#include <map>
#include <shared_mutex>

#include "devices/cuda/gpu.h"
#include "ucm/device.h"

namespace ucm::cuda {

// A run that lies within one pinned piece. `mapped` is the address at which a kernel reaches its
// buffer.
struct PinnedRun : Device::Run {
  Pointer mapped;
};

// The runs of a batch, split at the ends of pinned pieces, because the driver rejects a copy that
// spans two registrations.
struct SortedRuns {
  std::vector<PinnedRun> pinned;
  std::vector<Device::Run> pageable;
};

// Thread-safe.
class PinTable : public std::enable_shared_from_this<PinTable> {
 public:
  struct Result {
    std::shared_ptr<void> pins;  // The memory stays pinned while this is held.
    size_t pinned_bytes = 0;
    std::string failure{};  // Why the rest is not pinned, or "".
  };

  PinTable(std::shared_ptr<Gpu> gpu, size_t piece_bytes, Clock::duration timeout)
      : gpu_(std::move(gpu)), piece_bytes_(piece_bytes), timeout_(timeout) {}

  // Pins pieces until one fails. It starts at the beginning of `buffers`, which the store allocates
  // from first.
  Result Pin(std::span<std::byte> buffers, std::shared_ptr<void> owner);
  SortedRuns Sort(std::span<const Device::Run> runs) const;
  Device::Pinning totals() const;

 private:
  void Unpin(std::span<std::byte> buffers, size_t pinned_bytes);

  const std::shared_ptr<Gpu> gpu_;
  const size_t piece_bytes_;
  const Clock::duration timeout_;  // The deadline for pinning one piece.

  mutable std::shared_mutex mutex_;

  // Guarded by mutex_:
  // The pinned pieces, keyed by their end addresses.
  std::map<const std::byte*, std::shared_ptr<const Gpu::Pinned>> pieces_;
  Device::Pinning totals_;
};

}  // namespace ucm::cuda
