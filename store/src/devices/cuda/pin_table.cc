#include "devices/cuda/pin_table.h"

#include "devices/deadline.h"

namespace ucm::cuda {

PinTable::Result PinTable::Pin(std::span<std::byte> buffers, std::shared_ptr<void> owner) {
  Result result;
  size_t& done = result.pinned_bytes;
  try {
    while (done < buffers.size()) {
      const auto piece = buffers.subspan(done, std::min(piece_bytes_, buffers.size() - done));
      auto pinned = WithDeadline(timeout_, [gpu = gpu_, piece, owner] {
        const Gpu::Scope scope(*gpu);
        return gpu->Pin(piece, owner);
      });
      done += piece.size();
      std::lock_guard lock(mutex_);
      pieces_.emplace(buffers.data() + done, std::move(pinned));
    }
  } catch (const std::runtime_error& error) {
    result.failure = error.what();
  }
  result.pins = std::shared_ptr<void>(
      nullptr, [self = shared_from_this(), buffers, done](void*) { self->Unpin(buffers, done); });
  std::lock_guard lock(mutex_);
  totals_.pinned_bytes += done;
  totals_.pageable_bytes += buffers.size() - done;
  return result;
}

void PinTable::Unpin(std::span<std::byte> buffers, size_t pinned_bytes) {
  // Unpinning is slow, so this vector is declared before the lock, and destroyed after it is
  // released.
  std::vector<std::shared_ptr<const Gpu::Pinned>> released;
  std::lock_guard lock(mutex_);
  const auto end = pieces_.upper_bound(buffers.data() + pinned_bytes);
  for (auto piece = pieces_.upper_bound(buffers.data()); piece != end;) {
    released.push_back(std::move(piece->second));
    piece = pieces_.erase(piece);
  }
  totals_.pinned_bytes -= pinned_bytes;
  totals_.pageable_bytes -= buffers.size() - pinned_bytes;
}

SortedRuns PinTable::Sort(std::span<const Device::Run> runs) const {
  SortedRuns sorted;
  sorted.pinned.reserve(runs.size());
  std::shared_lock lock(mutex_);
  for (Device::Run run : runs) {
    while (run.size > 0) {
      const auto next = pieces_.upper_bound(run.buffer);
      if (next == pieces_.end() || std::less()(run.buffer, next->second->host.data())) {
        // Within a buffer, nothing after an unpinned byte is pinned.
        sorted.pageable.push_back(run);
        break;
      }
      const auto& [host, on_device] = *next->second;
      const size_t offset = run.buffer - host.data();
      const size_t size = std::min(run.size, host.size() - offset);
      sorted.pinned.push_back({{run.engine, run.buffer, size}, on_device + offset});
      run = {run.engine + size, run.buffer + size, run.size - size};
    }
  }
  return sorted;
}

Device::Pinning PinTable::totals() const {
  std::shared_lock lock(mutex_);
  return totals_;
}

}  // namespace ucm::cuda
