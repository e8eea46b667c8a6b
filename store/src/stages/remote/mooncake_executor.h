// Runs the Mooncake stage's lookups, reads and writes, with the next stage behind them.
#pragma once

#include "stages/buffer_pool.h"
#include "stages/chunk_copy.h"
#include "stages/recency.h"
#include "stages/remote/batcher.h"
#include "stages/remote/cluster.h"
#include "stages/shared_reads.h"
#include "ucm/mooncake_stage.h"

namespace ucm {

// The Mooncake stage's state and thread pools. Every job holds a reference to this object, because
// a thread that waits for a GPU can outlive the stage.
class MooncakeExecutor : public std::enable_shared_from_this<MooncakeExecutor> {
 public:
  using ContiguousBuffer = BufferPool::Buffer;

  MooncakeExecutor(const MooncakeOptions& options, std::shared_ptr<Remote> remote,
                   std::unique_ptr<Stage> next);

  void StartProbes();
  void Stop();
  void Prepare(const Memory& memory);

  void QueueLookup(const std::shared_ptr<Task>& task, const std::shared_ptr<const Query>& query,
                   size_t first);
  bool QueueRead(const Chunk& chunk);
  bool QueueDump(const Chunk& chunk);
  void QueueTouches(const Usage& usage);

  const std::shared_ptr<Remote> remote;
  const std::unique_ptr<Stage> next;
  const std::shared_ptr<Counters> counters = std::make_shared<Counters>();
  HealthMonitor health;

 private:
  // A value to read, and the size of the buffer for it.
  struct ValueRead {
    Chunk chunk;
    size_t room;
  };

  class PendingSave;

  void Find(const std::shared_ptr<Task>& task, const std::shared_ptr<const Query>& query, size_t i);

  bool QueueGet(const ValueRead& value);
  void Read(std::vector<ValueRead> batch);
  void CompleteLoads(const Chunk& first, const Status& status, const ChunkBuffer& bytes,
                     Counters* hit_counters);
  bool QueueFetch(const Chunk& chunk, const Status& cause);
  void Fetch(const Chunk& first);
  void Refill(const Chunk& loaded, std::span<const std::byte> data);

  Status CopyOut(const Chunk& chunk);
  void QueueWrite(const std::shared_ptr<PendingSave>& save);
  void Write(std::vector<std::shared_ptr<PendingSave>> saves);
  void QueueFlush(const std::shared_ptr<PendingSave>& save, std::byte* data);

  void NoteFallback(const Status& status);

  Cluster cluster_;
  Recency recency_;
  BufferPool read_buffers_, write_buffers_, fetch_buffers_;
  SharedReads reads_;
  Batcher<ValueRead> get_batcher_;
  Batcher<std::shared_ptr<PendingSave>> put_batcher_;
  Batcher<Address> touch_batcher_;
  ThreadPool probe_pool_, lookup_pool_, copy_pool_, fetch_pool_, flush_pool_;
};

}  // namespace ucm
