#include "stages/posix/finder.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <optional>

#include "stages/batch.h"

namespace ucm {
namespace {

// Storage is slow if its average answer takes this long. Every file then gets a thread of its own.
constexpr std::chrono::microseconds kSlowStorage{60};
// An answer counts as taking this long at most, so that one preemption does not make storage slow.
constexpr std::chrono::microseconds kLongestAnswer{200};
// On quick storage, waking a thread costs as much as asking about many files.
constexpr size_t kQuickFilesPerThread = 32;
constexpr size_t kQuickThreadsPerLookup = 8;
// A thread wakes only a few others, which wake more, so that its own file is not kept waiting.
constexpr size_t kThreadsWokenAtOnce = 4;

}  // namespace

// The file of one hash in one partition. Partitions are counted from the hash's sample.
struct Finder::File {
  size_t hash;
  size_t partition;
};

struct Finder::Answer {
  bool found = false;
  bool ends_job = false;                  // Whether the hashes after this one no longer matter.
  std::optional<Clock::duration> took{};  // Not set if storage did not have to be asked.
};

// One lookup. Most hashes that are absent are absent from every partition, so a hash's first file
// is asked about alone, and the others follow only if that is found.
struct Finder::Job {
  Job(std::shared_ptr<Task> t, Query q)
      : task(std::move(t)),
        query(std::move(q)),
        first_partition(query.scope == Query::Scope::kAllButSample && query.partitions.size() > 1),
        end_partition(query.scope == Query::Scope::kSample ? 1 : query.partitions.size()),
        found_files(query.hashes.size()),
        end(query.hashes.size()) {}

  // Returns how many files could be asked about now. Most prefix lookups miss at once, so they run
  // ahead of their answers only as those add up: by 1, 1, 4 and then 36 files.
  size_t Available() const {
    const size_t files = followers.size() + (end - std::min(next, end));
    const size_t ahead = query.prefix ? std::max<size_t>(1, answers * answers) : SIZE_MAX;
    return std::min(files, ahead - in_flight);
  }

  // Followers go first, so that a lookup which runs out of time has finished its leading hashes.
  File Take() {
    ++in_flight;
    if (followers.empty()) return {next++, first_partition};
    const File file = followers.front();
    followers.pop_front();
    return file;
  }

  const std::shared_ptr<Task> task;
  const Query query;
  const size_t first_partition, end_partition;
  std::vector<std::atomic<size_t>> found_files;  // For each hash.

  // Guarded by the finder's mutex:
  std::pair<size_t, size_t> key;  // The job's key in `ready_`, if it is there.
  size_t next = 0, end;           // The hashes whose first file has yet to be asked about.
  std::deque<File> followers;
  size_t in_flight = 0, answers = 0;
};

Finder::Finder(const PosixOptions& options, Counters& counters, FindFile find)
    : max_threads_(options.lookup_threads),
      max_jobs_(options.max_queued_blocks),
      counters_(counters),
      find_(std::move(find)),
      pool_("ucm-lookup", options.lookup_threads, options.lookup_threads) {}

void Finder::Lookup(const std::shared_ptr<void>& owner, std::shared_ptr<Task> task, Query query) {
  const auto job = std::make_shared<Job>(std::move(task), std::move(query));
  std::unique_lock lock(mutex_);
  const bool has_room = ready_.size() < max_jobs_;
  if (has_room) {
    job->key = {0, arrivals_++};
    Reschedule(job);
  }
  const size_t threads = ReserveThreads();
  lock.unlock();
  if (!StartThreads(owner, threads) || !has_room) {
    job->task->SettleFrom(0, Outcome::kDropped, kQueueFull);
  }
}

void Finder::Stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  ready_.clear();
  lock.unlock();
  pool_.Stop();
}

bool Finder::StartThreads(const std::shared_ptr<void>& owner, size_t count) {
  while (count > 0 && pool_.Submit([this, owner] { Serve(owner); })) --count;
  if (count == 0) return true;
  std::lock_guard lock(mutex_);
  threads_ -= count;
  starting_ -= count;
  return false;
}

void Finder::Serve(const std::shared_ptr<void>& owner) {
  std::unique_lock lock(mutex_);
  --starting_;
  while (!ready_.empty()) {
    const std::shared_ptr<Job> job = ready_.begin()->second;
    const File file = job->Take();
    Reschedule(job);
    const size_t threads = ReserveThreads();
    // Settling a hash can start another lookup, so the mutex is not held for that either.
    lock.unlock();
    StartThreads(owner, threads);
    const Answer answer = Ask(*job, file);
    lock.lock();
    Record(*job, file, answer);
    Reschedule(job);
  }
  --threads_;
}

Finder::Answer Finder::Ask(Job& job, const File& file) {
  const Query& query = job.query;
  if (!job.task->Pending(file.hash)) return {.ends_job = job.task->Done()};
  const size_t partition = (query.rotation + file.hash + file.partition) % query.partitions.size();
  const auto started = Clock::now();
  const Status status = find_({query.hashes[file.hash], query.partitions[partition]}, query.fresh);
  const Answer answer{status.ok(), query.prefix && !status.ok(), Clock::now() - started};
  if (!status.ok()) {
    job.task->Settle(file.hash, status.outcome, status.error);
    if (query.prefix) job.task->SettleFrom(file.hash, Outcome::kMissing);
  } else if (++job.found_files[file.hash] == job.end_partition - job.first_partition) {
    query.CountHit(counters_, file.hash);
    job.task->Settle(file.hash, Outcome::kOk);
  }
  return answer;
}

void Finder::Record(Job& job, const File& file, const Answer& answer) {
  --job.in_flight;
  if (answer.took) {
    ++job.answers;
    latency_ += (std::min<Clock::duration>(*answer.took, kLongestAnswer) - latency_) / 4;
  }
  if (answer.ends_job) job.end = std::min(job.end, file.hash);
  if (!answer.found || file.partition != job.first_partition) return;
  for (size_t partition = file.partition + 1; partition < job.end_partition; ++partition) {
    job.followers.push_back({file.hash, partition});
  }
}

void Finder::Reschedule(const std::shared_ptr<Job>& job) {
  const bool is_ready = !stopped_ && job->Available() > 0;
  auto node = ready_.extract(job->key);  // It is reused, since this runs twice for each file.
  job->key.first = job->answers + job->in_flight;
  if (is_ready && node) {
    node.key() = job->key;
    ready_.insert(std::move(node));
  } else if (is_ready) {
    ready_.emplace(job->key, job);
  }
}

// Returns how many more threads the ready jobs can use. The caller has to start them.
size_t Finder::ReserveThreads() {
  const size_t most = starting_ + std::min(max_threads_ - threads_, kThreadsWokenAtOnce);
  size_t wanted = 0;
  for (auto each = ready_.begin(); each != ready_.end() && wanted < most; ++each) {
    const Job& job = *each->second;
    const size_t if_quick =
        std::min(kQuickThreadsPerLookup, 1 + job.Available() / kQuickFilesPerThread);
    wanted += latency_ >= kSlowStorage ? job.Available() : size_t{job.in_flight < if_quick};
  }
  const size_t added = std::clamp(wanted, starting_, most) - starting_;
  threads_ += added;
  starting_ += added;
  return added;
}

}  // namespace ucm
