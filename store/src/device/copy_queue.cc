#include "device/copy_queue.h"

#include <algorithm>
#include <utility>

#include "device/deadline.h"
#include "placed.h"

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
    // The directions take turns, since the link carries both at once.
    if (!queued_[1 - turn_].empty()) turn_ = 1 - turn_;
    Flight& flight = flights_.emplace_back(CopyBatch{static_cast<Device::Direction>(turn_)});
    ++running_;
    lock.unlock();

    Fill(flight);
    if (Launch(flight)) return &flight;
    End(flight, {Outcome::kFailed, kAllStalled});
  }
}

void CopyQueue::Fill(Flight& flight) {
  Copies& queued = queued_[static_cast<size_t>(flight.direction)];
  for (size_t bytes = 0; bytes < kBatchBytes && flight.runs.size() < kBatchRuns;) {
    std::unique_lock lock(mutex_);
    if (queued.empty()) return;
    auto copy = std::move(queued.front());
    queued.pop_front();
    lock.unlock();

    const size_t first = flight.runs.size();
    if (!copy->Begin(flight.runs)) continue;
    for (const Device::Run& run : std::span(flight.runs).subspan(first)) bytes += run.size;
    flight.copies.push_back(std::move(copy));
  }
}

// Gives the batch a path and a deadline, unless it is empty or every path has stalled.
bool CopyQueue::Launch(Flight& flight) {
  const auto paths = options_.rank_paths(flight);
  std::lock_guard lock(mutex_);
  if (HasWork()) work_.notify_one();
  const auto path = std::ranges::find_if(paths, [&](size_t each) { return !stalled_[each]; });
  if (flight.copies.empty() || path == paths.end()) return false;
  flight.path = *path;
  flight.deadline = Clock::now() + options_.timeout;
  return true;
}

void CopyQueue::End(const CopyBatch& batch, const Status& status) {
  std::unique_lock lock(mutex_);
  const auto flight = std::ranges::find_if(flights_, [&](auto& each) { return &each == &batch; });
  if (!flight->stalled) {
    --running_;
  } else if (--stalled_[flight->path] == 0 && notices_.size() < kMostNotices) {
    notices_.push_back("the late " + options_.paths[flight->path] + " copies have ended");
  }
  Copies copies = std::move(flight->copies);
  flights_.erase(flight);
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
  if (notices_.size() < kMostNotices) notices_.push_back(std::move(notice));
}

std::vector<std::string> CopyQueue::TakeNotices() {
  std::lock_guard lock(mutex_);
  return std::exchange(notices_, {});
}

// Looks now and then, which spares each batch a timer. It outlasts Close() while batches run.
void CopyQueue::Watch() {
  const PlacedThread placed;
  std::unique_lock lock(mutex_);
  while (!closed_ || running_ > 0) {
    closing_.wait_for(lock, closed_ ? Clock::duration(kRecheck) : options_.timeout / 8);
    for (Flight& flight : flights_) {
      if (!flight.stalled && flight.deadline <= Clock::now()) Stall(flight);
    }
    // There may be no thread left to take these. Nor can this one end them: a copy can be the last
    // owner of its device, whose queue waits for this thread.
    if (HasWork() && Refusal())
      std::thread(Refuse, std::exchange(queued_, {}), *Refusal()).detach();
  }
}

void CopyQueue::Stall(Flight& flight) {
  const std::string late = "a " + options_.paths[flight.path] + " copy has not ended after " +
                           InMilliseconds(options_.timeout) + " (copy_timeout_ms)";
  flight.stalled = true;
  --running_;
  for (const auto& copy : flight.copies) copy->Stall({Outcome::kFailed, late});
  if (stalled_[flight.path]++ == 0 && notices_.size() < kMostNotices) {
    notices_.push_back(late + (Refusal() ? "; nothing is loaded or saved until it does"
                                         : "; copies take another path until it does"));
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
