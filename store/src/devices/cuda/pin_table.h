// Which of the store's buffers are pinned. Pinning goes in pieces, and may end short.
#pragma once

#include <map>
#include <shared_mutex>

#include "devices/cuda/gpu.h"
#include "ucm/device.h"

namespace ucm::cuda {

// A run within one pinned piece, with the address at which a kernel finds its buffer.
struct PinnedRun : Device::Run {
  Pointer mapped;
};

// The runs of a batch, cut where a piece ends: the driver takes no copy that crosses two.
struct SortedRuns {
  std::vector<PinnedRun> pinned;
  std::vector<Device::Run> pageable;
};

// Thread-safe.
class PinTable : public std::enable_shared_from_this<PinTable> {
 public:
  struct Result {
    std::shared_ptr<void> pins;  // they last as long as this is kept
    size_t pinned_bytes = 0;
    std::string failure{};  // why the rest is not pinned
  };

  PinTable(std::shared_ptr<Gpu> gpu, size_t piece_bytes, Clock::duration timeout)
      : gpu_(std::move(gpu)), piece_bytes_(piece_bytes), timeout_(timeout) {}

  // Pins from the start of `buffers`, which the store uses first, until a piece fails.
  Result Pin(std::span<std::byte> buffers, std::shared_ptr<void> owner);
  SortedRuns Sort(std::span<const Device::Run> runs) const;
  Device::Pinning totals() const;

 private:
  void Unpin(std::span<std::byte> buffers, size_t pinned_bytes);

  const std::shared_ptr<Gpu> gpu_;
  const size_t piece_bytes_;
  const Clock::duration timeout_;  // for each piece

  mutable std::shared_mutex mutex_;
  std::map<const std::byte*, std::shared_ptr<const Gpu::Pinned>> pieces_;  // by their ends
  Device::Pinning totals_;
};

}  // namespace ucm::cuda
