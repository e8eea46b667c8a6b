#include "ucm/posix_stage.h"

#include <algorithm>
#include <deque>
#include <stdexcept>

#include "core/thread_pool.h"
#include "stages/batch.h"
#include "stages/posix/collector.h"
#include "stages/posix/directory.h"
#include "stages/posix/file_reader.h"
#include "stages/posix/file_writer.h"
#include "stages/posix/finder.h"
#include "stages/posix/mount.h"

namespace ucm {
namespace {

constexpr size_t kTouchThreads = 4;
constexpr size_t kBlocksPerTouchJob = 64;

// The Posix stage's state and thread pools. Every job holds a reference to this object, because a
// thread that is stuck on a mount outlives the stage.
class PosixExecutor : public std::enable_shared_from_this<PosixExecutor> {
 public:
  PosixExecutor(const PosixOptions& options, std::shared_ptr<FileSystem> files)
      : health(options.health),
        options_(options),
        files_(OnlyWhileMounted(std::move(files), options.roots)),
        recency_(options.max_age),
        collector_(options_, *files_, recency_, health, *counters),
        link_(options.transfer_threads),
        reader_(options, *counters, link_),
        writer_(options, recency_, health, *counters, link_, collector_),
        finder_(options, *counters, std::bind_front(&PosixExecutor::Find, this)),
        maintenance_pool_("ucm-maintenance", 3, 3),
        touch_pool_("ucm-touch", kTouchThreads,
                    options.max_queued_blocks / kBlocksPerTouchJob + 1) {
    for (const std::string& root : options.roots) {
      directories_.emplace_back(root, options.direct_io, *files_, recency_, health);
    }
  }

  void Start() {
    const auto self = shared_from_this();
    const auto start_loop = [&](std::function<void()> loop) {
      if (!maintenance_pool_.Submit(std::move(loop)))
        throw std::runtime_error("cannot start a thread");
    };
    if (options_.health.probe_interval > Clock::duration::zero()) {
      start_loop([self] {
        self->health.Watch([&] { return CatchAsStatus([&] { return self->Probe(); }); });
      });
    }
    for (const auto& loop : collector_.Loops()) start_loop([self, loop] { loop(); });
  }

  void Stop() {
    health.Stop();
    collector_.Stop();
    finder_.Stop();
    reader_.Stop();
    writer_.Stop();
    maintenance_pool_.Stop();
    touch_pool_.Stop();
  }

  void Prepare(const Memory& memory) {
    reader_.Prepare(memory);
    writer_.Prepare(memory);
  }

  void QueueLookup(std::shared_ptr<Task> task, Query query) {
    finder_.Lookup(shared_from_this(), std::move(task), std::move(query));
  }

  bool QueueRead(const Chunk& chunk) {
    return reader_.Queue(shared_from_this(), DirectoryOf(chunk.address().hash), chunk);
  }

  bool QueueWrite(const Chunk& chunk) {
    return writer_.Queue(shared_from_this(), DirectoryOf(chunk.address().hash), chunk);
  }

  void QueueTouches(const Usage& usage) {
    std::vector<std::pair<Address, int64_t>> due;
    for (size_t i = 0; i < usage.hashes.size(); ++i) {
      const Address address = usage.AddressOf(i);
      if (const auto time = recency_.TimeToSet(address, usage.UseOf(i)))
        due.emplace_back(address, *time);
      if (due.size() < kBlocksPerTouchJob && (due.empty() || i + 1 < usage.hashes.size())) continue;
      const bool queued = touch_pool_.Submit([self = shared_from_this(), due] {
        for (const auto& [block, time] : due) self->DirectoryOf(block.hash).Touch(block, time);
      });
      if (!queued) return health.Notice("touch", "storage is too slow to record every use");
      due.clear();
    }
  }

  const std::shared_ptr<Counters> counters = std::make_shared<Counters>();
  HealthMonitor health;

 private:
  Directory& DirectoryOf(const Hash& hash) {
    return *std::ranges::max_element(directories_, {}, [&](auto& d) { return d.Weight(hash); });
  }

  template <typename Work>
  Status Attempt(HealthMonitor::Activity activity, Work work) {
    Status status = CatchAsStatus(work);
    health.Record(activity, status);
    counters->CountFault(status);
    return status;
  }

  Status Probe() {
    for (Directory& directory : directories_) {
      if (Status status = directory.Probe(); !status.ok()) return status;
    }
    return {};
  }

  Status Find(const Address& address, bool fresh) {
    return Attempt(HealthMonitor::kLookup,
                   [&] { return DirectoryOf(address.hash).Find(address, fresh); });
  }

  const PosixOptions options_;
  const std::shared_ptr<FileSystem> files_;
  std::deque<Directory> directories_;
  Recency recency_;
  Collector collector_;
  LinkShare link_;
  // Reads and writes have separate buffers, so that stuck writes cannot starve loads.
  FileReader reader_;
  FileWriter writer_;
  Finder finder_;
  // The maintenance pool runs three loops: the health probe and the collector's two.
  ThreadPool maintenance_pool_, touch_pool_;
};

// Accepts requests and queues their chunks on the executor. Destroying the stage stops the
// executor's pools.
class PosixStage final : public Stage {
 public:
  PosixStage(const PosixOptions& options, std::shared_ptr<FileSystem> files)
      : executor_(std::make_shared<PosixExecutor>(options, std::move(files))) {
    executor_->Start();
  }
  ~PosixStage() override { executor_->Stop(); }

  void Prepare(const Memory& memory) override { executor_->Prepare(memory); }

  void Lookup(std::shared_ptr<Task> task, Query query) override {
    query.CountAsked(executor_->counters, *task);
    if (Admit(task)) executor_->QueueLookup(std::move(task), std::move(query));
  }

  void Load(std::shared_ptr<Task> task, Transfer transfer) override {
    if (!Admit(task)) return;
    QueueChunks(std::move(task), transfer,
                [&](const Chunk& chunk) { return executor_->QueueRead(chunk); });
    executor_->QueueTouches(transfer);
  }

  void Dump(std::shared_ptr<Task> task, Transfer transfer) override {
    if (!Admit(task)) return;
    QueueChunks(std::move(task), std::move(transfer),
                [&](const Chunk& chunk) { return executor_->QueueWrite(chunk); });
  }

  void Touch(const Usage& usage) override {
    if (CheckHealth().state != Health::State::kStalled) executor_->QueueTouches(usage);
  }

  // On a stuck mount every store thread may be blocked, so the calling thread drops the waiting
  // tasks.
  Health CheckHealth() override {
    const Health health = executor_->health.Check();
    executor_->counters->stalled = health.state == Health::State::kStalled;
    if (health.state == Health::State::kStalled) {
      for (const auto& task : tasks_.Take()) task->SettleFrom(0, Outcome::kDropped, health.detail);
    }
    return health;
  }

  std::vector<std::string> TakeNotices() override { return executor_->health.TakeNotices(); }
  CountersByStage ListCounters() override { return {{"posix", executor_->counters}}; }

 private:
  // Registers the task, and returns whether to run it. If storage is stalled, CheckHealth() drops
  // the task.
  bool Admit(const std::shared_ptr<Task>& task) {
    tasks_.Add(task);
    return CheckHealth().state != Health::State::kStalled;
  }

  const std::shared_ptr<PosixExecutor> executor_;
  TaskList tasks_;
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
