#include "ucm/mooncake_stage.h"

#include <algorithm>
#include <stdexcept>

#include "stages/remote/mooncake_executor.h"

namespace ucm {
namespace {

constexpr auto kStalled = Health::State::kStalled;

// Accepts requests and queues their chunks on the executor. Unlike the Posix stage, it need not
// drop running work in an outage, because every call to the remote has a deadline.
class MooncakeStage final : public Stage {
 public:
  MooncakeStage(const MooncakeOptions& options, std::shared_ptr<Remote> remote,
                std::unique_ptr<Stage> next)
      : executor_(std::make_shared<MooncakeExecutor>(options, std::move(remote), std::move(next))),
        next_(executor_->next.get()) {
    if (options.health.probe_interval > Clock::duration::zero()) executor_->StartProbes();
  }
  ~MooncakeStage() override { executor_->Stop(); }

  void Prepare(const Memory& memory) override {
    executor_->Prepare(memory);
    if (next_) next_->Prepare(memory);
  }

  void Lookup(std::shared_ptr<Task> task, Query query) override {
    query.CountAsked(executor_->counters, *task);
    if (Bypassed(task, &Stage::Lookup, query)) return;
    executor_->QueueLookup(task, std::make_shared<const Query>(std::move(query)), 0);
  }

  void Load(std::shared_ptr<Task> task, Transfer transfer) override {
    if (Bypassed(task, &Stage::Load, transfer)) return;
    if (next_) next_->Touch(transfer);
    QueueChunks(std::move(task), std::move(transfer),
                [&](const Chunk& chunk) { return executor_->QueueRead(chunk); });
  }

  void Dump(std::shared_ptr<Task> task, Transfer transfer) override {
    if (Bypassed(task, &Stage::Dump, transfer)) return;
    QueueChunks(std::move(task), std::move(transfer),
                [&](const Chunk& chunk) { return executor_->QueueDump(chunk); });
  }

  void Touch(const Usage& usage) override {
    if (OwnHealth().state != kStalled) executor_->QueueTouches(usage);
    if (next_) next_->Touch(usage);
  }

  // The result is kStalled only if both stages are stalled. If just one is, the result is kFailing,
  // and a notice tells the operator about the outage.
  Health CheckHealth() override {
    const Health own = OwnHealth();
    if (!next_) return own;
    const Health behind = next_->CheckHealth();
    if (own.state == kStalled && behind.state == kStalled) {
      return {kStalled, own.detail + ", and " + behind.detail};
    }
    const Health& worse = behind.state > own.state ? behind : own;
    if (const bool out = worse.state == kStalled; one_stage_stalled_.exchange(out) != out && out) {
      executor_->health.Notice("outage " + std::to_string(++outages_),
                               worse.detail + "; requests go on with the other stage");
    }
    return {std::min(worse.state, Health::State::kFailing), worse.detail};
  }

  std::vector<std::string> TakeNotices() override {
    std::vector<std::string> notices = executor_->health.TakeNotices();
    std::ranges::move(executor_->remote->TakeNotices(), std::back_inserter(notices));
    if (next_) std::ranges::move(next_->TakeNotices(), std::back_inserter(notices));
    return notices;
  }

  CountersByStage ListCounters() override {
    CountersByStage all = next_ ? next_->ListCounters() : CountersByStage{};
    all.emplace("mooncake", executor_->counters);
    return all;
  }

 private:
  Health OwnHealth() {
    std::string outage = executor_->remote->Outage();
    Health own = outage.empty() ? executor_->health.Check() : Health{kStalled, std::move(outage)};
    executor_->counters->stalled = own.state == kStalled;
    return own;
  }

  // While Mooncake is stalled, this passes the request to the next stage, or drops it if there is
  // none, and returns true.
  template <typename Request>
  bool Bypassed(const std::shared_ptr<Task>& task,
                void (Stage::*method)(std::shared_ptr<Task>, Request), Request& request) {
    const Health own = OwnHealth();
    if (own.state != kStalled) return false;
    if (next_) {
      std::invoke(method, next_, task, std::move(request));
    } else {
      task->SettleFrom(0, Outcome::kDropped, own.detail);
    }
    return true;
  }

  const std::shared_ptr<MooncakeExecutor> executor_;
  Stage* const next_;
  std::atomic<bool> one_stage_stalled_ = false;
  std::atomic<size_t> outages_ = 0;
};

}  // namespace

std::unique_ptr<Stage> NewMooncakeStage(const MooncakeOptions& options,
                                        std::shared_ptr<Remote> remote,
                                        std::unique_ptr<Stage> next) {
  if (options.relay_threads == 0 || options.max_queued_blocks == 0) {
    throw std::invalid_argument("thread counts and queue sizes must be positive");
  }
  return std::make_unique<MooncakeStage>(options, std::move(remote), std::move(next));
}

}  // namespace ucm
