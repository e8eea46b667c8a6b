// The Posix stage's loads, which read, verify and copy each file a slice at a time.
#pragma once

#include <memory>

#include "core/thread_pool.h"
#include "stages/buffer_pool.h"
#include "stages/posix/link_share.h"
#include "stages/posix/open_file.h"
#include "stages/posix/slices.h"
#include "stages/shared_reads.h"
#include "ucm/posix_stage.h"

namespace ucm {

// Reads the file's header into `header`, which names its address. `expected_size` is a guess that
// saves a call if it is right. Returns the status of the reads, and sets `parsed` if that is kOk.
Status ReadHeader(StoredFile& file, size_t expected_size, ChunkHeader& header, Status& parsed);

// Thread-safe.
class FileReader {
 public:
  FileReader(const PosixOptions& options, Counters& counters, LinkShare& link);

  void Prepare(const Memory& memory);
  // Returns false if the queue is full. `stage` must keep this object and the directory alive.
  bool Queue(const std::shared_ptr<void>& stage, Directory& directory, const Chunk& chunk);
  void Stop() { threads_.Stop(); }

 private:
  class Read;

  const bool expects_compression_;
  const Slicer slicer_;
  Counters& counters_;
  LinkShare& link_;
  BufferPool buffers_;
  SharedReads reads_;
  ThreadPool threads_;
};

}  // namespace ucm
