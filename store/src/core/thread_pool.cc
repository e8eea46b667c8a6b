#include "core/thread_pool.h"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "core/affinity.h"

namespace ucm {
namespace {

using WeightedJob = std::pair<std::function<void()>, size_t>;
// By the started weight at which each job is due. Equal keys keep the order of their insertion.
using JobQueue = std::multimap<size_t, WeightedJob>;

constexpr std::chrono::milliseconds kStuckAfter{200};

// Asynchronous signals are left to the host program's own threads.
void BlockSignals() {
  sigset_t signals;
  sigfillset(&signals);
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

// The threads share this state, because a detached thread can outlive the pool.
struct ThreadPool::State {
  std::string name;
  size_t max_threads = 0;
  size_t max_queued = 0;

  // Guards the members below.
  std::mutex mutex;
  std::condition_variable work;
  std::condition_variable idle;
  JobQueue queue;
  size_t queued_weight = 0;
  size_t started_weight = 0;
  std::vector<std::thread> threads;
  size_t busy = 0;
  bool stopped = false;

  void Serve() {
    const ScopedAffinity affinity;
    pthread_setname_np(pthread_self(), name.c_str());
    BlockSignals();
    // Under SCHED_BATCH the thread gets the same share of the CPU, but does not preempt the engine
    // when it wakes. This is a hint, so an error is ignored.
    const sched_param none{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &none);
    std::unique_lock lock(mutex);
    while (true) {
      work.wait(lock, [this] { return stopped || !queue.empty(); });
      if (stopped) return;
      auto [job, weight] = std::move(queue.begin()->second);
      queue.erase(queue.begin());
      queued_weight -= weight;
      started_weight += weight;
      ++busy;
      lock.unlock();
      job();
      job = nullptr;
      lock.lock();
      if (--busy == 0) idle.notify_all();
    }
  }
};

ThreadPool::ThreadPool(std::string name, size_t max_threads, size_t max_queued)
    : state_(std::make_shared<State>()) {
  state_->name = std::move(name);
  state_->max_threads = max_threads;
  state_->max_queued = max_queued;
}

bool ThreadPool::Submit(std::function<void()> job, size_t weight, size_t may_be_overtaken_by) {
  State& s = *state_;
  std::unique_lock lock(s.mutex);
  if (s.stopped || s.queued_weight >= s.max_queued) return false;
  if (s.busy + s.queue.size() >= s.threads.size() && s.threads.size() < s.max_threads) {
    try {
      s.threads.emplace_back([state = state_] { state->Serve(); });
    } catch (const std::system_error&) {
      if (s.threads.empty()) return false;  // Otherwise an existing thread runs the job.
    }
  }
  s.queue.emplace(s.started_weight + may_be_overtaken_by, WeightedJob(std::move(job), weight));
  s.queued_weight += weight;
  lock.unlock();
  s.work.notify_one();
  return true;
}

void ThreadPool::Stop() {
  State& s = *state_;
  JobQueue discarded;
  std::vector<std::thread> threads;
  std::unique_lock lock(s.mutex);
  if (s.stopped) return;
  s.stopped = true;
  discarded.swap(s.queue);
  threads.swap(s.threads);
  s.work.notify_all();
  const bool all_idle = s.idle.wait_for(lock, kStuckAfter, [&] { return s.busy == 0; });
  lock.unlock();
  for (std::thread& thread : threads) all_idle ? thread.join() : thread.detach();
}

}  // namespace ucm
