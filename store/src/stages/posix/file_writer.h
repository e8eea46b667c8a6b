// The Posix stage's dumps, which copy, encode and write each file a slice at a time.
#pragma once

#include <memory>

#include "core/thread_pool.h"
#include "stages/batch.h"
#include "stages/buffer_pool.h"
#include "stages/posix/collector.h"
#include "stages/posix/link_share.h"
#include "stages/posix/open_file.h"
#include "stages/posix/slices.h"
#include "ucm/posix_stage.h"

namespace ucm {

// A copy thread takes a chunk's slices in order, as buffers become free. A write job runs only
// while the file's next slice is ready, and never waits for a copy or a buffer. So every buffer
// that is held gets written, and the two pools cannot deadlock. Thread-safe.
class FileWriter {
 public:
  FileWriter(const PosixOptions& options, Recency& recency, HealthMonitor& health,
             Counters& counters, LinkShare& link, Collector& collector);

  void Prepare(const Memory& memory);
  // Returns false if the queue is full. `stage` must keep this object and the directory alive.
  bool Queue(const std::shared_ptr<void>& stage, Directory& directory, const Chunk& chunk);
  void Stop();

 private:
  struct AbandonedFile;
  class Save;

  const bool compress_;
  const Slicer slicer_;
  Recency& recency_;
  HealthMonitor& health_;
  Counters& counters_;
  LinkShare& link_;
  Collector& collector_;
  BufferPool buffers_;
  // Copies have their own pool, so that the engine gets its slots back even while writes are slow.
  ThreadPool copy_pool_, write_pool_;
};

}  // namespace ucm
