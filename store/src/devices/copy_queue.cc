#include "devices/copy_queue.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "core/affinity.h"
#include "devices/deadline.h"

namespace ucm {
namespace {

constexpr size_t kMostNotices = 64;
constexpr char kAllStalled[] = "the device has not finished an earlier copy";

}  // namespace

CopyQueue::CopyQueue(Options options)
    : options_(std::move(options)),
      stalled_(options_.paths.size()),
      watchdog_([this] { Watch(); }) {}

void CopyQueue::Push(Device::Direction direction, std::unique_ptr<Device::Copy> copy) {
  std::unique_lock lock(mutex_);
  if (const auto refusal = Refusal()) {
    lock.unlock();
    return copy->End(*refusal);
  }
  queued_[static_cast<size_t>(direction)].push_back(std::move(copy));
  if (HasWork()) work_.notify_one();
}

const CopyBatch* CopyQueue::Take() {
  while (true) {
    std::unique_lock lock(mutex_);
    work_.wait(lock, [this] { return closed_ || HasWork(); });
    if (closed_) return nullptr;
    // The two directions alternate, because the link carries both at once.
    if (!queued_[1 - turn_].empty()) turn_ = 1 - turn_;
    InFlightBatch& in_flight =
        in_flight_.emplace_back(CopyBatch{static_cast<Device::Direction>(turn_)});
    ++running_;
    lock.unlock();

    Fill(in_flight);
    lock.lock();
    if (HasWork()) work_.notify_one();
    if (!in_flight.copies.empty() && Route(in_flight)) return &in_flight;
    lock.unlock();
    End(in_flight, {Outcome::kFailed, kAllStalled});
  }
}

void CopyQueue::Fill(InFlightBatch& in_flight) {
  Copies& queued = queued_[static_cast<size_t>(in_flight.direction)];
  for (size_t bytes = 0; bytes < kBatchBytes && in_flight.runs.size() < kBatchRuns;) {
    std::unique_lock lock(mutex_);
    if (queued.empty()) return;
    auto copy = std::move(queued.front());
    queued.pop_front();
    lock.unlock();

    const size_t first = in_flight.runs.size();
    if (!copy->Begin(in_flight.runs)) continue;
    for (const Device::Run& run : std::span(in_flight.runs).subspan(first)) bytes += run.size;
    in_flight.copies.push_back(std::move(copy));
  }
}

// Assigns the batch a path and a deadline. Returns false if every path is stalled or has already
// failed this batch.
bool CopyQueue::Route(InFlightBatch& in_flight) {
  for (const bool last_resort : {false, true}) {
    for (const size_t path : options_.fallback_order(in_flight)) {
      if (stalled_[path] || in_flight.errors.contains(path)) continue;
      if (last_resorts_.contains(path) != last_resort) continue;
      in_flight.path = path;
      in_flight.deadline = Clock::now() + options_.timeout;
      return true;
    }
  }
  return false;
}

std::list<CopyQueue::InFlightBatch>::iterator CopyQueue::Find(const CopyBatch& batch) {
  return std::ranges::find_if(in_flight_,
                              [&](const InFlightBatch& each) { return &each == &batch; });
}

bool CopyQueue::Reroute(const CopyBatch& batch, const std::string& error) {
  std::lock_guard lock(mutex_);
  InFlightBatch& in_flight = *Find(batch);
  in_flight.errors[in_flight.path] = error;
  return !in_flight.stalled && Route(in_flight);
}

void CopyQueue::End(const CopyBatch& batch, const Status& status) {
  std::unique_lock lock(mutex_);
  const auto in_flight = Find(batch);
  const std::string& name = options_.paths[in_flight->path];
  if (!in_flight->stalled) {
    --running_;
  } else if (--stalled_[in_flight->path] == 0) {
    NoticeLocked("the late " + name + " copies have ended");
  }
  for (const auto& [path, error] : in_flight->errors) {
    if (!status.ok() || !last_resorts_.insert(path).second) continue;
    NoticeLocked(error + "; " + name + " copies take the place of " + options_.paths[path] +
                 " copies");
  }
  Copies copies = std::move(in_flight->copies);
  in_flight_.erase(in_flight);
  if (HasWork()) work_.notify_one();
  lock.unlock();
  for (; !copies.empty(); copies.pop_front()) copies.front()->End(status);
}

void CopyQueue::Close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  work_.notify_all();
  closing_.notify_all();
  auto refused = std::exchange(queued_, {});
  const Status status = *Refusal();
  lock.unlock();
  Refuse(std::move(refused), status);
}

void CopyQueue::Notice(std::string notice) {
  std::lock_guard lock(mutex_);
  NoticeLocked(std::move(notice));
}

void CopyQueue::NoticeLocked(std::string notice) {
  if (notices_.size() < kMostNotices) notices_.push_back(std::move(notice));
}

std::vector<std::string> CopyQueue::TakeNotices() {
  std::lock_guard lock(mutex_);
  return std::exchange(notices_, {});
}

// The watchdog polls the deadlines, so that a batch needs no timer of its own. After Close(), it
// continues until no batch is running.
void CopyQueue::Watch() {
  const ScopedAffinity affinity;
  pthread_setname_np(pthread_self(), "ucm-watchdog");
  std::unique_lock lock(mutex_);
  while (!closed_ || running_ > 0) {
    closing_.wait_for(lock, closed_ ? Clock::duration(kRecheck) : options_.timeout / 8);
    for (InFlightBatch& in_flight : in_flight_) {
      if (!in_flight.stalled && in_flight.deadline <= Clock::now()) Stall(in_flight);
    }
    // When every path is stalled, no copy thread may be free to fail the queued copies. A new
    // thread does that, because destroying a copy can destroy its device, whose destructor joins
    // the watchdog.
    if (HasWork() && Refusal())
      std::thread(Refuse, std::exchange(queued_, {}), *Refusal()).detach();
  }
}

void CopyQueue::Stall(InFlightBatch& in_flight) {
  const std::string late = "a " + options_.paths[in_flight.path] + " copy has not ended after " +
                           InMilliseconds(options_.timeout) + " (copy_timeout_ms)";
  in_flight.stalled = true;
  --running_;
  for (const auto& copy : in_flight.copies) copy->Stall({Outcome::kFailed, late});
  last_resorts_.insert(in_flight.path);
  if (stalled_[in_flight.path]++ == 0) {
    NoticeLocked(late + (Refusal() ? "; nothing is loaded or saved until it does"
                                   : "; copies take another path from now on"));
  }
  work_.notify_all();
}

std::optional<Status> CopyQueue::Refusal() const {
  if (closed_) return Status{Outcome::kFailed, "the device is closed"};
  if (std::ranges::count(stalled_, 0) == 0) return Status{Outcome::kFailed, kAllStalled};
  return std::nullopt;
}

void CopyQueue::Refuse(std::array<Copies, 2> refused, Status status) {
  for (const Copies& copies : refused) {
    for (const auto& copy : copies) copy->End(status);
  }
}

bool CopyQueue::HasWork() const {
  return running_ < options_.streams && !(queued_[0].empty() && queued_[1].empty());
}

}  // namespace ucm
