#include "ucm/posix_stage.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <stdexcept>
#include <tuple>

#include "buffer_pool.h"
#include "directory.h"
#include "thread_pool.h"

namespace ucm {
namespace {

constexpr size_t kCopyThreads = 2;
constexpr size_t kBlocksPerLookupThread = 32;
constexpr std::string_view kQueueFull = "the store's queue is full";

struct Search {
  Search(std::shared_ptr<Task> t, Query q) : task(std::move(t)), query(std::move(q)) {}

  const std::shared_ptr<Task> task;
  const Query query;
  std::atomic<size_t> next = 0;
};

struct Batch {
  Batch(std::shared_ptr<Task> t, Transfer x)
      : task(std::move(t)), transfer(std::move(x)), file(transfer.memory->part_sizes()) {}

  const std::shared_ptr<Task> task;
  const Transfer transfer;
  const BlockFile file;
};

// One block of a load or dump.
struct Block {
  std::shared_ptr<const Batch> batch;
  size_t index;

  Address address() const { return {batch->transfer.hashes[index], batch->transfer.partition}; }
  bool Pending() const { return batch->task->Pending(index); }
  void Settle(const Status& status) const {
    batch->task->Settle(index, status.outcome, status.error);
  }
  bool Copy(Device::Direction direction, std::span<std::byte> image) const {
    const Transfer& t = batch->transfer;
    // Waiting for compute is not part of the copy, so the task can expire meanwhile.
    if (const Status ready = t.after && Pending() ? t.after->Wait() : Status{}; !ready.ok()) {
      Settle(ready);
    }
    std::byte* payload = image.data() + batch->file.offset(t.parts.first);
    return batch->task->Copy(
        index, [&] { return t.memory->Copy(direction, t.slots[index], t.parts, payload); });
  }
};

// Running out of memory fails one block, not the engine.
template <typename Work>
Status Guarded(Work work) {
  try {
    return work();
  } catch (const std::exception& error) {
    return {Outcome::kFailed, error.what()};
  }
}

// Shared with every job, since a thread that is stuck on a mount outlives the stage.
class Workers : public std::enable_shared_from_this<Workers> {
 public:
  Workers(const PosixOptions& options, std::shared_ptr<FileSystem> files)
      : health(options.probe_timeout),
        options_(options),
        files_(std::move(files)),
        read_buffers_(options.buffer_bytes / 2),
        write_buffers_(options.buffer_bytes / 2),
        prober_("ucm-health", 1, 1),
        finders_("ucm-lookup", options.lookup_threads, options.max_queued_blocks),
        readers_("ucm-read", options.transfer_threads, options.max_queued_blocks),
        copiers_("ucm-copy", kCopyThreads, options.max_queued_blocks),
        writers_("ucm-write", options.transfer_threads, options.max_queued_blocks) {
    for (const std::string& root : options.roots) {
      directories_.emplace_back(root, options.direct_io, *files_, health);
    }
  }

  void Start() {
    if (options_.probe_interval.count() == 0) return;
    const bool started = prober_.Submit([self = shared_from_this()] {
      self->health.Watch(self->options_.probe_interval, [&] { return self->Ping(); });
    });
    if (!started) throw std::runtime_error("cannot start a thread");
  }

  void Stop() {
    health.Stop();
    for (ThreadPool* pool : {&prober_, &finders_, &readers_, &copiers_, &writers_}) pool->Stop();
  }

  void Prepare(const Memory& memory) {
    const size_t size = BlockFile(memory.part_sizes()).size();
    read_buffers_.Prepare(size + kAlignment, memory.device());
    write_buffers_.Prepare(size, memory.device());
  }

  bool QueueSearch(const std::shared_ptr<Search>& search) {
    return finders_.Submit([self = shared_from_this(), search] { self->Find(search); });
  }

  // Loads of one block that overlap in time share a single read.
  bool QueueRead(const Block& block) {
    const Transfer& t = block.batch->transfer;
    const ReadKey key{block.address(), t.memory.get(), t.parts.first, t.parts.end};
    std::lock_guard lock(reads_mutex_);
    const auto [read, is_new] = reads_.try_emplace(key);
    if (is_new && !readers_.Submit([self = shared_from_this(), key] { self->Read(key); })) {
      reads_.erase(read);
      return false;
    }
    // A read that never returns must not collect waiters for ever.
    std::vector<Block>& waiters = read->second;
    if (waiters.size() == waiters.capacity()) {
      std::erase_if(waiters, [](const Block& waiter) { return !waiter.Pending(); });
    }
    waiters.push_back(block);
    return true;
  }

  bool QueueWrite(const Block& block) {
    return copiers_.Submit([self = shared_from_this(), block] {
      if (Status status = Guarded([&] { return self->CopyOut(block); }); !status.ok()) {
        block.Settle(status);
      }
    });
  }

  HealthMonitor health;

 private:
  using ReadKey = std::tuple<Address, const Memory*, size_t, size_t>;

  Directory& DirectoryOf(const Hash& hash) {
    return *std::ranges::max_element(directories_, {}, [&](auto& d) { return d.Weight(hash); });
  }

  template <typename Work>
  Status Attempt(HealthMonitor::Activity activity, Work work) {
    Status status = Guarded(work);
    health.Record(activity, status);
    return status;
  }

  Status Ping() {
    for (Directory& directory : directories_) {
      if (Status status = directory.Ping(); !status.ok()) return status;
    }
    return {};
  }

  void Find(const std::shared_ptr<Search>& search) {
    const auto& [partitions, hashes, prefix] = search->query;
    for (size_t i; (i = search->next++) < hashes.size() && search->task->Pending(i);) {
      const Hash& hash = hashes[i];
      Status status;
      for (const Partition& partition : partitions) {
        status = Attempt(HealthMonitor::kLookup,
                         [&] { return DirectoryOf(hash).Find({hash, partition}); });
        if (!status.ok()) break;
      }
      search->task->Settle(i, status.outcome, status.error);
      if (prefix && !status.ok()) return search->task->SettleFrom(i, Outcome::kMissing);
      // Most misses end at the first block, so only now are more threads worth waking.
      if (i == 0) {
        size_t threads = std::min(options_.lookup_threads, hashes.size() / kBlocksPerLookupThread);
        while (threads > 1 && QueueSearch(search)) --threads;
      }
    }
  }

  void Read(const ReadKey& key) {
    std::unique_lock lock(reads_mutex_);
    const auto read = reads_.find(key);  // stays valid: only this job removes it
    const Block first = read->second.front();
    lock.unlock();

    // Giving up and leaving the table are one step, so that no new waiter is stranded.
    const auto still_wanted = [&] {
      std::lock_guard guard(reads_mutex_);
      if (std::ranges::any_of(read->second, &Block::Pending)) return true;
      reads_.erase(read);
      return false;
    };
    BufferPool::Buffer image;
    const Status status = Guarded([&]() -> Status {
      const BlockFile& file = first.batch->file;
      image = read_buffers_.Acquire(file.size() + kAlignment, still_wanted);
      if (!image) return {Outcome::kCancelled};
      const Address address = first.address();
      return Attempt(HealthMonitor::kRead, [&] {
        return DirectoryOf(address.hash).Read(address, file, first.batch->transfer.parts, *image);
      });
    });
    if (status.outcome == Outcome::kCancelled) return;

    lock.lock();
    const std::vector<Block> waiters = std::move(reads_.extract(read).mapped());
    lock.unlock();
    for (const Block& block : waiters) {
      if (!status.ok() || block.Copy(Device::Direction::kToEngine, *image)) block.Settle(status);
    }
  }

  // Copying has threads of its own, so that the engine gets its memory back while writes wait.
  Status CopyOut(const Block& block) {
    auto image = write_buffers_.Acquire(block.batch->file.size(), [&] { return block.Pending(); });
    if (!image || !block.Copy(Device::Direction::kFromEngine, *image)) return {Outcome::kCancelled};
    const bool queued =
        writers_.Submit([self = shared_from_this(), block, image] { self->Write(block, *image); });
    return queued ? Status{} : Status{Outcome::kDropped, std::string(kQueueFull)};
  }

  void Write(const Block& block, std::span<std::byte> image) {
    if (!block.Pending()) return;
    const Address address = block.address();
    block.batch->file.Seal(address, image);
    block.Settle(Attempt(HealthMonitor::kWrite,
                         [&] { return DirectoryOf(address.hash).Write(address, image); }));
  }

  const PosixOptions options_;
  const std::shared_ptr<FileSystem> files_;
  std::deque<Directory> directories_;
  BufferPool read_buffers_, write_buffers_;  // apart, so that stuck writes cannot starve loads
  std::mutex reads_mutex_;
  std::map<ReadKey, std::vector<Block>> reads_;
  ThreadPool prober_, finders_, readers_, copiers_, writers_;
};

class PosixStage final : public Stage {
 public:
  PosixStage(const PosixOptions& options, std::shared_ptr<FileSystem> files)
      : workers_(std::make_shared<Workers>(options, std::move(files))) {
    workers_->Start();
  }
  ~PosixStage() override { workers_->Stop(); }

  void Prepare(const Memory& memory) override { workers_->Prepare(memory); }

  void Lookup(std::shared_ptr<Task> task, Query query) override {
    if (Admit(*task) && !workers_->QueueSearch(std::make_shared<Search>(task, std::move(query)))) {
      task->SettleFrom(0, Outcome::kDropped, kQueueFull);
    }
  }

  void Load(std::shared_ptr<Task> task, Transfer transfer) override {
    Queue(&Workers::QueueRead, std::move(task), std::move(transfer));
  }

  void Dump(std::shared_ptr<Task> task, Transfer transfer) override {
    Queue(&Workers::QueueWrite, std::move(task), std::move(transfer));
  }

  Health CheckHealth() override { return workers_->health.Check(); }
  std::vector<std::string> TakeNotices() override { return workers_->health.TakeNotices(); }

 private:
  bool Admit(Task& task) {
    const Health health = CheckHealth();
    if (health.state != Health::State::kStalled) return true;
    task.SettleFrom(0, Outcome::kDropped, health.detail);
    return false;
  }

  // What does not fit is the tail, which is the least use without its head.
  void Queue(bool (Workers::*queue)(const Block&), std::shared_ptr<Task> task, Transfer transfer) {
    if (!Admit(*task)) return;
    const auto batch = std::make_shared<const Batch>(task, std::move(transfer));
    for (size_t i = 0; i < batch->transfer.hashes.size(); ++i) {
      if (!std::invoke(queue, *workers_, Block{batch, i})) {
        return task->SettleFrom(i, Outcome::kDropped, kQueueFull);
      }
    }
  }

  const std::shared_ptr<Workers> workers_;
};

}  // namespace

std::unique_ptr<Stage> NewPosixStage(const PosixOptions& options,
                                     std::shared_ptr<FileSystem> files) {
  if (options.roots.empty()) throw std::invalid_argument("the store needs a directory");
  if (options.transfer_threads == 0 || options.lookup_threads == 0 ||
      options.max_queued_blocks == 0) {
    throw std::invalid_argument("thread counts and queue sizes must be positive");
  }
  return std::make_unique<PosixStage>(options, std::move(files));
}

}  // namespace ucm
