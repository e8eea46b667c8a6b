// Copies a chunk between the engine's memory and a stage's buffers, in one copy or several.
#pragma once

#include <functional>

#include "stages/batch.h"
#include "stages/segment.h"

namespace ucm {

// Some parts of a chunk in a stage's buffer, back to back. A stalled copy can outlive the store, so
// this object keeps the buffer and its pool alive.
struct ChunkBuffer {
  // Owns the buffer's pool. It is declared before `buffer`, so that it is released after it.
  std::shared_ptr<void> stage;
  std::shared_ptr<const void> buffer;
  std::byte* data;
  Extent extent;          // The blocks that each part has here. A copy may want fewer.
  size_t first_part = 0;  // The part that starts at `data`.
  // If there is more than one segment, the parts are scattered over these instead.
  std::span<const Segment> segments{};
};

// Both functions wait for the transfer's fence, and submit one copy to the device. Each of the
// transfer's parts must be in exactly one copy. A copy that fails settles the chunk.

// Settles the chunk once all its parts have arrived, or at once if the load is a prefetch.
// `hit_counters` belongs to the stage that held the chunk, and is null if that stage has already
// counted the load.
void CopyToEngine(const Chunk& chunk, PartRange parts, ChunkBuffer bytes, Counters* hit_counters);

// Releases the chunk's slots once all its parts have been copied. If this copy succeeds before its
// deadline, `on_copied` runs, on any thread. Its failure settles the chunk.
void CopyFromEngine(const Chunk& chunk, PartRange parts, ChunkBuffer bytes,
                    std::function<Status()> on_copied);

// Returns the runs of a slice's parts to copy at a time. A device that copies on the CPU gets small
// ones, so that the copy and the checksum read each byte from main memory only once between them.
std::vector<PartRange> CopySteps(const ChunkFile& file, PartRange slice, const Device& device);

}  // namespace ucm
