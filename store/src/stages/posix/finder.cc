#include "stages/posix/finder.h"

#include <algorithm>
#include <atomic>

#include "stages/batch.h"

namespace ucm {
namespace {

// A lookup gets one thread for each 32 files, and after 32 files a thread lets other lookups run.
constexpr size_t kFilesPerLookupTurn = 32;

}  // namespace

// One lookup, shared by the threads that work on it. `next` is the index of the next block to
// check.
struct Finder::Job {
  const std::shared_ptr<void> owner;
  const std::shared_ptr<Task> task;
  const Query query;
  std::atomic<size_t> next = 0;
  std::atomic<bool> fanned_out = false;
};

Finder::Finder(const PosixOptions& options, Counters& counters, FindFile find)
    : max_threads_(options.lookup_threads),
      counters_(counters),
      find_(std::move(find)),
      pool_("ucm-lookup", options.lookup_threads, options.max_queued_blocks) {}

void Finder::Lookup(std::shared_ptr<void> owner, std::shared_ptr<Task> task, Query query) {
  if (!Queue(std::make_shared<Job>(std::move(owner), task, std::move(query)))) {
    task->SettleFrom(0, Outcome::kDropped, kQueueFull);
  }
}

bool Finder::Queue(const std::shared_ptr<Job>& job) {
  return pool_.Submit([this, job] { Run(job); });
}

void Finder::Run(const std::shared_ptr<Job>& job) {
  const auto& [partitions, hashes, prefix, fresh, extents] = job->query;
  size_t files = 0;
  for (size_t i; (i = job->next++) < hashes.size() && !job->task->Done();) {
    if (!job->task->Pending(i)) continue;
    Status status;
    for (const Partition& partition : partitions) {
      status = find_({hashes[i], partition}, fresh);
      if (!status.ok()) break;
    }
    counters_.lookup_hits += status.ok();
    job->task->Settle(i, status.outcome, status.error);
    if (prefix && !status.ok()) return job->task->SettleFrom(i, Outcome::kMissing);
    // Most lookups that miss do so at their first block, so more threads join only after that
    // block.
    if (!job->fanned_out.exchange(true)) {
      const size_t left = (hashes.size() - i) * partitions.size();
      size_t threads = std::min(max_threads_, left / kFilesPerLookupTurn);
      while (threads > 1 && Queue(job)) --threads;
    }
    // The job requeues itself, or one long lookup could hold every thread until other lookups had
    // expired.
    if ((files += partitions.size()) >= kFilesPerLookupTurn && Queue(job)) return;
  }
}

}  // namespace ucm
