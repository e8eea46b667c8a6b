#include "stages/remote/mooncake_executor.h"

#include <algorithm>
#include <stdexcept>

#include "format/chunk_encoder.h"
#include "stages/next_stage.h"

namespace ucm {
namespace {

constexpr size_t kMooncakeCopyThreads = 2;
constexpr size_t kCallThreads = 4;  // Lookups, reads and writes each get this many.
constexpr size_t kKeysPerLookup = 1024;
constexpr std::chrono::seconds kRefillTimeout{30};
static_assert(3 * kCallThreads + 2 == Remote::kCallers, "with one for touches and one for probes");

// A batch is limited so that the buffers can hold one batch for every thread.
size_t BatchBytes(const MooncakeOptions& options) {
  return options.buffer_bytes / 2 / kCallThreads;
}

// Turns an image, which has the chunk's parts after room for its header, into the chunk's file.
void EncodeValue(const Chunk& chunk, std::span<std::byte> image) {
  ChunkEncoder(chunk.File(), chunk.memory().chunking().layout)
      .Encode(chunk.memory().all_parts(), image);
}

// Mooncake returns a whole value, so loads of different parts of a chunk share one read.
SharedReads::Key ReadKeyOf(const Chunk& chunk) {
  return SharedReads::KeyOf(chunk, chunk.memory().all_parts());
}

}  // namespace

// An encoded chunk that is being written to one or two stages. The chunk is settled when all of
// them have answered, and succeeds if any of them stored it. Thread-safe.
class MooncakeExecutor::PendingSave {
 public:
  PendingSave(Chunk c, ContiguousBuffer i, int stages)
      : chunk(std::move(c)), image(std::move(i)), stages_left_(stages) {}

  void End(const Status& status) {
    std::lock_guard lock(mutex_);
    if (status.ok() || !best_) best_ = status;
    if (--stages_left_ == 0) chunk.Settle(*best_);
  }

  const Chunk chunk;
  const ContiguousBuffer image;

 private:
  std::mutex mutex_;

  // Guarded by mutex_:
  int stages_left_;
  std::optional<Status> best_;
};

MooncakeExecutor::MooncakeExecutor(const MooncakeOptions& options, std::shared_ptr<Remote> r,
                                   std::unique_ptr<Stage> n)
    : remote(std::move(r)),
      next(std::move(n)),
      health(options.health),
      cluster_(*remote, health, *counters),
      read_buffers_(options.buffer_bytes / 2, [this](auto pages) { remote->Register(pages); }),
      write_buffers_(options.buffer_bytes / 2, [this](auto pages) { remote->Register(pages); }),
      fetch_buffers_(options.buffer_bytes / 2),
      get_batcher_("ucm-get", kCallThreads, options.max_queued_blocks, BatchBytes(options)),
      put_batcher_("ucm-put", kCallThreads, options.max_queued_blocks, BatchBytes(options)),
      touch_batcher_("ucm-renew", 1, options.max_queued_blocks, 0),
      probe_pool_("ucm-probe", 1, 1),
      lookup_pool_("ucm-find", kCallThreads, options.max_queued_blocks),
      copy_pool_("ucm-copy", kMooncakeCopyThreads, options.max_queued_blocks),
      fetch_pool_("ucm-fetch", options.relay_threads, options.max_queued_blocks),
      flush_pool_("ucm-flush", options.relay_threads, options.max_queued_blocks) {}

void MooncakeExecutor::StartProbes() {
  const bool started = probe_pool_.Submit([self = shared_from_this()] {
    self->health.Watch([&] { return CatchAsStatus([&] { return self->cluster_.Probe(); }); });
  });
  if (!started) throw std::runtime_error("cannot start a thread");
}

void MooncakeExecutor::Stop() {
  health.Stop();
  remote->Stop();
  get_batcher_.Stop();
  put_batcher_.Stop();
  touch_batcher_.Stop();
  for (ThreadPool* pool : {&probe_pool_, &lookup_pool_, &copy_pool_, &fetch_pool_, &flush_pool_})
    pool->Stop();
}

void MooncakeExecutor::Prepare(const Memory& memory) {
  const Address in_format_2{{}, {.owner = OwnerTag{}}};
  const size_t size = ChunkFile(in_format_2, {0, memory.chunking().blocks}, memory).size();
  read_buffers_.Prepare(size, memory.device());
  write_buffers_.Prepare(size, memory.device());
  if (next) fetch_buffers_.Prepare(size, memory.device());
}

void MooncakeExecutor::QueueLookup(const std::shared_ptr<Task>& task,
                                   const std::shared_ptr<const Query>& query, size_t first) {
  const bool queued = lookup_pool_.Submit(
      [self = shared_from_this(), task, query, first] { self->Find(task, query, first); });
  if (!queued) task->SettleFrom(0, Outcome::kDropped, kQueueFull);
}

bool MooncakeExecutor::QueueRead(const Chunk& chunk) {
  return reads_.Join(ReadKeyOf(chunk), chunk,
                     [&] { return QueueGet({chunk, chunk.File().size()}); });
}

bool MooncakeExecutor::QueueDump(const Chunk& chunk) {
  const auto copy_out = [self = shared_from_this(), chunk] {
    if (Status status = CatchAsStatus([&] { return self->CopyOut(chunk); }); !status.ok()) {
      chunk.Settle(status);
    }
  };
  return copy_pool_.Submit(copy_out, chunk.in_task.blocks);
}

void MooncakeExecutor::QueueTouches(const Usage& usage) {
  const auto find = [self = shared_from_this()](const auto& due) { self->cluster_.Find(due); };
  for (size_t i = 0; i < usage.hashes.size(); ++i) {
    const Address address = usage.AddressOf(i);
    if (recency_.TimeToSet(address, usage.UseOf(i)) && !touch_batcher_.Submit(address, 0, find)) {
      return health.Notice("touch", "Mooncake is too slow to record every use");
    }
  }
}

// Blocks that Mooncake lacks stay pending, and go to the next stage. While that stage is stalled,
// they are reported as missing instead. Its error would otherwise end the search for a hybrid
// model's state, or a decode server's wait for its prefill.
//
// This makes one call, for the hashes from the index `i` on. The rest go to the back of the
// queue, so that a short lookup does not wait for the whole of a long one.
void MooncakeExecutor::Find(const std::shared_ptr<Task>& task,
                            const std::shared_ptr<const Query>& query, size_t i) {
  const bool alone = !next || next->CheckHealth().state == Health::State::kStalled;
  std::vector<size_t> asked;
  std::vector<Address> addresses;
  for (; i < query->hashes.size() && addresses.size() < kKeysPerLookup; ++i) {
    if (!task->Pending(i)) continue;
    asked.push_back(i);
    for (const Partition& each : query->partitions) addresses.push_back({query->hashes[i], each});
  }
  const std::vector<Status> statuses = cluster_.Find(addresses);
  const size_t shards = query->partitions.size();
  for (size_t k = 0; k < asked.size(); ++k) {
    const auto own = std::span(statuses).subspan(k * shards, shards);
    const auto miss = std::ranges::find_if_not(own, &Status::ok);
    if (miss == own.end()) {
      query->CountHit(*counters, asked[k]);
      task->Settle(asked[k], Outcome::kOk);
    } else if (alone) {
      task->Settle(asked[k], miss->outcome, miss->error);
      if (!query->prefix) continue;
      task->SettleFrom(asked[k], Outcome::kMissing);
      break;
    }
  }
  if (task->Done()) return;
  if (i < query->hashes.size()) return QueueLookup(task, query, i);
  if (next) next->Lookup(task, *query);
}

bool MooncakeExecutor::QueueGet(const ValueRead& value) {
  const auto read = std::bind_front(&MooncakeExecutor::Read, shared_from_this());
  return get_batcher_.Submit(value, value.room, read, value.chunk.in_task.blocks);
}

void MooncakeExecutor::Read(std::vector<ValueRead> batch) {
  // The batch takes a single buffer. Threads that each held some buffers while waiting for more
  // could deadlock.
  size_t size = 0;
  for (const ValueRead& each : batch) size += each.room;
  const ContiguousBuffer buffer = read_buffers_.Acquire(size, [&] {
    std::erase_if(
        batch, [&](const ValueRead& each) { return !reads_.StillWanted(ReadKeyOf(each.chunk)); });
    return !batch.empty();
  });
  if (!buffer) return;
  std::vector<Cluster::Image> images;
  for (std::span<std::byte> rest = *buffer; const auto& [chunk, room] : batch) {
    images.push_back({chunk.File(), rest.first(room)});
    rest = rest.subspan(room);
  }
  const std::vector<Cluster::Value> values = cluster_.Read(images, read_buffers_.LargestBuffer());
  for (size_t i = 0; i < batch.size(); ++i) {
    const Chunk& chunk = batch[i].chunk;
    const auto& [status, room, data, extent] = values[i];
    if (room > 0 && QueueGet({chunk, room})) continue;
    if (!status.ok() && next && QueueFetch(chunk, status)) continue;
    CompleteLoads(chunk, status, {shared_from_this(), buffer, data, extent}, counters.get());
  }
}

void MooncakeExecutor::CompleteLoads(const Chunk& first, const Status& status,
                                     const ChunkBuffer& bytes, Counters* hit_counters) {
  for (const Chunk& chunk : reads_.Finish(ReadKeyOf(first))) {
    if (status.ok()) {
      CopyToEngine(chunk, chunk.transfer().parts, bytes, hit_counters);
    } else {
      chunk.Settle(status);
    }
  }
}

bool MooncakeExecutor::QueueFetch(const Chunk& chunk, const Status& cause) {
  NoteFallback(cause);
  return fetch_pool_.Submit([self = shared_from_this(), chunk] { self->Fetch(chunk); },
                            chunk.in_task.blocks, chunk.batch->blocks);
}

// Loads a chunk from the next stage. Fetches have their own buffers, so that trouble in one stage
// does not delay hits in the other.
void MooncakeExecutor::Fetch(const Chunk& first) {
  const auto wanted = [&, key = ReadKeyOf(first)] { return reads_.StillWanted(key); };
  ContiguousBuffer bytes;
  const Status status = CatchAsStatus([&]() -> Status {
    bytes = fetch_buffers_.Acquire(first.raw_size(), wanted);
    if (!bytes) return {Outcome::kCancelled};
    return TransferWithNextStage(*next, &Stage::Load, first, {bytes.get(), 1}, wanted);
  });
  if (status.outcome == Outcome::kCancelled) return;
  std::byte* data = bytes ? bytes->data() : nullptr;
  CompleteLoads(first, status, {shared_from_this(), bytes, data, first.extent()}, nullptr);
  if (status.ok()) Refill(first, bytes->first(first.raw_size()));
}

// Writes a chunk that came from the next stage back to Mooncake. The engine never saves a chunk
// that hit, so this is how a cluster that lost its chunks warms up again.
void MooncakeExecutor::Refill(const Chunk& loaded, std::span<const std::byte> data) {
  const ChunkFile file = loaded.File();
  const ContiguousBuffer image = write_buffers_.TryAcquire(file.size(), Clock::duration::zero());
  if (!image) return;
  std::ranges::copy(data, image->data() + file.header().size);
  EncodeValue(loaded, *image);
  const Chunk refill = Chunk::Alone({loaded.usage(), loaded.transfer().memory, {}}, kRefillTimeout);
  QueueWrite(std::make_shared<PendingSave>(refill, image, 1));
}

// Copies have their own pool, so that the engine gets its slots back even while writes are slow.
Status MooncakeExecutor::CopyOut(const Chunk& chunk) {
  const ChunkFile file = chunk.File();
  const ContiguousBuffer image =
      write_buffers_.Acquire(file.size(), [&] { return chunk.Pending(); });
  if (!image) return {Outcome::kCancelled};
  std::byte* data = image->data() + file.header().size;
  const ChunkBuffer bytes{shared_from_this(), image, data, chunk.extent()};
  CopyFromEngine(chunk, file.all_parts(), bytes, [=, this] {
    EncodeValue(chunk, *image);
    const auto save = std::make_shared<PendingSave>(chunk, image, next ? 2 : 1);
    QueueWrite(save);
    if (next) QueueFlush(save, data);
    return Status{};
  });
  return {};
}

void MooncakeExecutor::QueueWrite(const std::shared_ptr<PendingSave>& save) {
  const auto write = std::bind_front(&MooncakeExecutor::Write, shared_from_this());
  if (!put_batcher_.Submit(save, save->image->size(), write, save->chunk.in_task.blocks)) {
    save->End({Outcome::kDropped, std::string(kQueueFull)});
  }
}

void MooncakeExecutor::Write(std::vector<std::shared_ptr<PendingSave>> saves) {
  std::erase_if(saves, [](const auto& save) { return !save->chunk.Pending(); });
  std::vector<Cluster::Image> images;
  for (const auto& save : saves) {
    images.push_back({save->chunk.File(), *save->image});
  }
  for (auto save = saves.begin(); const Status& status : cluster_.Write(images)) {
    if (next) NoteFallback(status);
    (*save++)->End(status);
  }
}

void MooncakeExecutor::QueueFlush(const std::shared_ptr<PendingSave>& save, std::byte* data) {
  const bool queued = flush_pool_.Submit([self = shared_from_this(), save, data] {
    const auto wanted = [&] { return save->chunk.Pending(); };
    if (!wanted()) return;
    const Status status = CatchAsStatus([&] {
      const Segment bytes(data, save->chunk.raw_size());
      return TransferWithNextStage(*self->next, &Stage::Dump, save->chunk, {&bytes, 1}, wanted);
    });
    self->NoteFallback(status);
    save->End(status);
  });
  if (!queued) save->End({Outcome::kDropped, std::string(kQueueFull)});
}

// Reports a fault as a notice, because the task does not show a fault that the other stage made
// up for. Messages contain keys and paths, so only the text before the first slash is the
// notice's topic.
void MooncakeExecutor::NoteFallback(const Status& status) {
  if (status.outcome != Outcome::kFailed && status.outcome != Outcome::kDamaged) return;
  health.Notice(status.error.substr(0, status.error.find('/')), status.error);
}

}  // namespace ucm
