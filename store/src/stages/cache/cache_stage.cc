#include "ucm/cache_stage.h"

#include <condition_variable>
#include <stdexcept>

#include "core/thread_pool.h"
#include "stages/batch.h"
#include "stages/cache/block_index.h"
#include "stages/chunk_copy.h"
#include "stages/next_stage.h"
#include "stages/shared_reads.h"

namespace ucm {
namespace {

using Buffer = BlockIndex::Buffer;
using Held = BlockIndex::Held;
using Wanted = std::function<bool()>;

// The deadline for repeating a write that failed. No caller waits for that write.
constexpr std::chrono::seconds kRewriteTimeout{30};

// The Cache stage's state and thread pools. Every job holds a reference to this object, because a
// thread that waits for a GPU can outlive the stage.
class CacheExecutor : public std::enable_shared_from_this<CacheExecutor> {
 public:
  CacheExecutor(const CacheOptions& options, std::unique_ptr<Stage> next_stage,
                std::unique_ptr<CachePolicy> policy)
      : block_index(options, std::move(policy), *counters),
        next(std::move(next_stage)),
        max_dirty_bytes_(options.capacity_bytes / 2),
        load_pool_("ucm-cache-out", options.copy_threads, options.max_queued_blocks),
        save_pool_("ucm-cache-in", options.copy_threads, options.max_queued_blocks),
        fetch_pool_("ucm-fetch", options.transfer_threads, options.max_queued_blocks),
        flush_pool_("ucm-flush", options.transfer_threads, options.max_queued_blocks) {}

  void Stop() {
    for (ThreadPool* pool : {&load_pool_, &save_pool_, &fetch_pool_, &flush_pool_}) pool->Stop();
  }

  // Hits go straight to the load pool, so they never queue behind reads of storage in the fetch
  // pool.
  bool QueueLoad(const Chunk& chunk) {
    const auto self = shared_from_this();
    if (const Held held = block_index.Find(chunk); held.bytes) {
      return QueueCopy(chunk, held, counters.get());
    }
    if (!next) {
      chunk.Settle({Outcome::kMissing});
      return true;
    }
    // A load of some parts fetches all the parts, because the other parts are usually loaded
    // next.
    const auto key = SharedReads::KeyOf(chunk, chunk.memory().all_parts());
    return reads_.Join(key, chunk, [&] {
      return fetch_pool_.Submit([self, key, chunk] { self->Fetch(key, chunk); },
                                chunk.in_task.blocks, chunk.batch->blocks);
    });
  }

  bool QueueDump(const Chunk& chunk) {
    const auto copy_out = [self = shared_from_this(), chunk] {
      if (const Status status = CatchAsStatus([&] { return self->CopyOut(chunk); }); !status.ok()) {
        self->counters->CountFault(status);
        chunk.Settle(status);
      }
    };
    return save_pool_.Submit(copy_out, chunk.in_task.blocks);
  }

  // Reports a use to the next stage, and repeats the writes of these chunks that had failed, as in
  // an outage. The engine never saves a chunk again while it hits, so this is the only chance to
  // store it.
  void TouchNext(const Usage& usage) {
    if (!next) return;
    next->Touch(usage);
    for (size_t i = 0; i < usage.hashes.size() && HasDirtyRoom(); ++i) {
      const auto [held, source] = block_index.TakeFailedWrite(usage.AddressOf(i));
      if (!source) continue;
      Transfer rewrite{usage.Only(i), source, {}};
      if (usage.partition.owner) rewrite.extents = {held.extent};
      const Chunk chunk = Chunk::Alone(std::move(rewrite), kRewriteTimeout);
      QueueFlush(chunk, held.bytes, ReserveDirtyBytes(chunk.raw_size(), [] { return false; }));
    }
  }

  const std::shared_ptr<Counters> counters = std::make_shared<Counters>();
  BlockIndex block_index;
  const std::unique_ptr<Stage> next;

 private:
  ChunkBuffer AsChunkBuffer(const Held& held) {
    const auto& segments = held.bytes->segments;
    return {shared_from_this(), held.bytes, segments.front().data(), held.extent, 0, segments};
  }

  // Reads a chunk from the next stage into the tier, for all the loads that wait for it.
  void Fetch(const SharedReads::Key& key, const Chunk& first) {
    const Wanted wanted = [&] { return reads_.StillWanted(key); };
    // The chunk may have arrived while this job was queued.
    Held held = block_index.Find(first);
    Counters* hit_counters = held.bytes ? counters.get() : nullptr;
    const Status status = held.bytes ? Status{} : CatchAsStatus([&]() -> Status {
      held = {block_index.Allocate(first.raw_size(), wanted), first.extent()};
      if (!held.bytes) return {Outcome::kCancelled};
      const Status loaded =
          TransferWithNextStage(*next, &Stage::Load, first, held.bytes->segments, wanted);
      if (loaded.ok()) block_index.Insert(first, held.bytes);
      return loaded;
    });
    if (status.outcome == Outcome::kCancelled) return;
    // The copies go to the load pool, because a copy may have to wait for the engine's compute, and
    // the next fetch should not.
    for (const Chunk& chunk : reads_.Finish(key)) {
      if (!status.ok()) {
        chunk.Settle(status);
      } else if (!QueueCopy(chunk, held, hit_counters)) {
        chunk.Settle({Outcome::kDropped, std::string(kQueueFull)});
      }
    }
  }

  bool QueueCopy(const Chunk& chunk, const Held& held, Counters* hit_counters) {
    const auto copy = [self = shared_from_this(), chunk, held, hit_counters] {
      CopyToEngine(chunk, chunk.transfer().parts, self->AsChunkBuffer(held), hit_counters);
    };
    return load_pool_.Submit(copy, chunk.in_task.blocks);
  }

  bool IsFlushed(const Chunk& chunk) const { return next && chunk.transfer().write_through; }

  Status CopyOut(const Chunk& chunk) {
    const Wanted wanted = [&] { return chunk.Pending(); };
    const auto reservation =
        IsFlushed(chunk) ? ReserveDirtyBytes(chunk.raw_size(), wanted) : nullptr;
    const Buffer bytes = block_index.Allocate(chunk.raw_size(), wanted);
    if (!bytes) return {Outcome::kCancelled};
    CopyFromEngine(chunk, chunk.transfer().parts, AsChunkBuffer({bytes, chunk.extent()}),
                   [=, this] { return InsertAndFlush(chunk, bytes, reservation); });
    return {};
  }

  Status InsertAndFlush(const Chunk& chunk, const Buffer& bytes,
                        const std::shared_ptr<void>& reservation) {
    block_index.Insert(chunk, bytes);
    counters->CountDump(chunk.in_task.blocks, chunk.raw_size());
    if (IsFlushed(chunk)) {
      QueueFlush(chunk, bytes, reservation);
    } else {
      chunk.Settle({});
    }
    return {};
  }

  void QueueFlush(const Chunk& chunk, const Buffer& bytes,
                  const std::shared_ptr<void>& reservation) {
    const auto end = [self = shared_from_this(), chunk](const Status& status) {
      if (!status.ok()) self->block_index.MarkWriteFailed(chunk);
      chunk.Settle(status);
    };
    const bool queued =
        flush_pool_.Submit([this, self = shared_from_this(), end, chunk, bytes, reservation] {
          const Wanted wanted = [&] { return chunk.Pending(); };
          if (!wanted()) return end({Outcome::kCancelled});
          end(CatchAsStatus([&] {
            return TransferWithNextStage(*next, &Stage::Dump, chunk, bytes->segments, wanted);
          }));
        });
    if (!queued) end({Outcome::kDropped, std::string(kQueueFull)});
  }

  bool HasDirtyRoom() {
    std::lock_guard lock(mutex_);
    return dirty_bytes_ < max_dirty_bytes_;
  }

  // Dirty chunks, which wait to be written to the next stage, cannot be evicted. They are limited
  // to half of the tier, so that slow writes cannot starve loads. This waits for room while
  // `wanted` is true, and the reservation lasts until the result is destroyed.
  std::shared_ptr<void> ReserveDirtyBytes(size_t size, const Wanted& wanted) {
    std::unique_lock lock(mutex_);
    while (dirty_bytes_ > 0 && dirty_bytes_ + size > max_dirty_bytes_ && wanted()) {
      written_.wait_for(lock, kRecheck);
    }
    dirty_bytes_ += size;
    lock.unlock();
    return std::shared_ptr<void>(nullptr, [self = shared_from_this(), size](void*) {
      std::lock_guard guard(self->mutex_);
      self->dirty_bytes_ -= size;
      self->written_.notify_one();
    });
  }

  const size_t max_dirty_bytes_;
  std::mutex mutex_;
  std::condition_variable written_;

  // Guarded by mutex_:
  size_t dirty_bytes_ = 0;

  SharedReads reads_;
  // The load and save pools copy to and from the engine. The fetch and flush pools read from and
  // write to the next stage.
  ThreadPool load_pool_, save_pool_, fetch_pool_, flush_pool_;
};

// Accepts requests and queues their chunks on the executor. Destroying the stage stops the
// executor's pools.
class CacheStage final : public Stage, public MemoryTier {
 public:
  CacheStage(const CacheOptions& options, std::unique_ptr<Stage> next,
             std::unique_ptr<CachePolicy> policy)
      : executor_(std::make_shared<CacheExecutor>(options, std::move(next), std::move(policy))),
        next_(executor_->next.get()) {}
  ~CacheStage() override { executor_->Stop(); }

  void Prepare(const Memory& memory) override {
    executor_->block_index.Prepare(memory);
    // The next stage only ever sees this stage's host buffers, and never the engine's memory.
    if (next_) next_->Prepare(*AsMemory(memory, 1, {}));
  }

  void Lookup(std::shared_ptr<Task> task, Query query) override {
    const std::vector<bool> found = executor_->block_index.Contains(query);
    query.CountAsked(executor_->counters, *task);
    for (size_t i = 0; i < found.size(); ++i) {
      if (found[i]) query.CountHit(*executor_->counters, i);
    }
    task->SettleWhere(found, Outcome::kOk);
    if (!next_) return task->SettleFrom(0, Outcome::kMissing);
    if (!task->Done()) next_->Lookup(std::move(task), std::move(query));
  }

  void Load(std::shared_ptr<Task> task, Transfer transfer) override {
    // A layer-by-layer load counts as a use only when its last part is requested. Until then the
    // policy treats the chunks like prefetched ones, which still await their request.
    if (transfer.parts.end == transfer.memory->all_parts().end) Observe(transfer);
    QueueLoads(std::move(task), std::move(transfer));
  }

  void Dump(std::shared_ptr<Task> task, Transfer transfer) override {
    Observe(transfer);
    QueueChunks(std::move(task), std::move(transfer),
                [&](const Chunk& chunk) { return executor_->QueueDump(chunk); });
  }

  void Touch(const Usage& usage) override {
    executor_->block_index.Observe(usage);
    for (size_t i = 0; i < usage.hashes.size(); ++i)
      executor_->block_index.Touch(usage.AddressOf(i), usage.UseOf(i));
    executor_->TouchNext(usage);
  }

  Health CheckHealth() override {
    executor_->block_index.DropExpired();  // An idle server calls no other method.
    return next_ ? next_->CheckHealth() : Health{};
  }

  std::vector<std::string> TakeNotices() override {
    return next_ ? next_->TakeNotices() : std::vector<std::string>{};
  }

  CountersByStage ListCounters() override {
    CountersByStage all = next_ ? next_->ListCounters() : CountersByStage{};
    all.emplace("cache", executor_->counters);
    return all;
  }

  void Prefetch(std::shared_ptr<Task> task, Transfer transfer) override {
    QueueLoads(std::move(task), std::move(transfer));
  }

  void Clear() override { executor_->block_index.Clear(); }
  std::vector<Change> TakeChanges() override { return executor_->block_index.TakeChanges(); }

 private:
  void Observe(const Transfer& transfer) { executor_->block_index.Observe(transfer); }

  void QueueLoads(std::shared_ptr<Task> task, Transfer transfer) {
    executor_->TouchNext(transfer);
    QueueChunks(std::move(task), std::move(transfer),
                [&](const Chunk& chunk) { return executor_->QueueLoad(chunk); });
  }

  const std::shared_ptr<CacheExecutor> executor_;
  Stage* const next_;
};

}  // namespace

std::unique_ptr<Stage> NewCacheStage(const CacheOptions& options, std::unique_ptr<Stage> next,
                                     std::unique_ptr<CachePolicy> policy) {
  if (options.copy_threads == 0 || options.transfer_threads == 0 ||
      options.max_queued_blocks == 0) {
    throw std::invalid_argument("thread counts and queue sizes must be positive");
  }
  return std::make_unique<CacheStage>(options, std::move(next), std::move(policy));
}

}  // namespace ucm
