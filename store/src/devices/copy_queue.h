// The queue of copies for an accelerator. It groups them into batches, picks a copy path for each
// batch, and enforces a deadline.
#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "ucm/device.h"

namespace ucm {

// The copies that share one stream and one synchronisation. No copy is delayed to fill a batch: a
// batch is whatever was queued while the streams were busy.
struct CopyBatch {
  Device::Direction direction;
  std::vector<Device::Run> runs{};
  // An index into CopyQueue::Options::paths.
  size_t path = 0;
};

// A copy cannot be cancelled on an accelerator. So a batch that passes its deadline "stalls": its
// blocks fail, its slots and buffers stay reserved, and its path gets no more work until the batch
// ends. After that the path is used only as a last resort, like a path that failed a batch which
// another path then copied. Thread-safe.
class CopyQueue {
 public:
  // 16 MiB take about a third of a millisecond on PCIe 5, which hides the cost of a
  // synchronisation.
  static constexpr size_t kBatchBytes = 16 << 20;
  static constexpr size_t kBatchRuns = 4096;

  struct Options {
    std::vector<std::string> paths;  // The names of the copy paths.
    // The number of batches that may run at once, not counting stalled ones.
    size_t streams;
    Clock::duration timeout;
    // Returns the indices of all the paths, in the order in which to try them for this batch.
    std::function<std::span<const size_t>(const CopyBatch&)> fallback_order;
  };

  // Throws std::runtime_error if the watchdog thread cannot be started.
  explicit CopyQueue(Options options);
  // REQUIRES: every batch has ended.
  ~CopyQueue() { Close(); }

  void Push(Device::Direction direction, std::unique_ptr<Device::Copy> copy);
  // Waits for the next batch, which stays valid until End(). Returns null once the queue is closed.
  const CopyBatch* Take();
  // Call Reroute() and End() only when none of the batch's bytes are in flight any more.

  // Moves a failed batch to the next path in its fallback order. Returns false if there is none, or
  // if the batch has stalled.
  bool Reroute(const CopyBatch& batch, const std::string& error);
  void End(const CopyBatch& batch, const Status& status);
  // Fails the copies that are queued, and all later ones.
  void Close();

  void Notice(std::string notice);
  std::vector<std::string> TakeNotices();

 private:
  using Copies = std::deque<std::unique_ptr<Device::Copy>>;

  struct InFlightBatch : CopyBatch {
    Copies copies{};
    Clock::time_point deadline = Clock::time_point::max();
    bool stalled = false;
    std::map<size_t, std::string> errors{};  // The error of each path that failed this batch.
  };

  void Fill(InFlightBatch& in_flight);
  void Watch();
  static void Refuse(std::array<Copies, 2> refused, Status status);

  // These methods require mutex_.
  bool Route(InFlightBatch& in_flight);
  std::list<InFlightBatch>::iterator Find(const CopyBatch& batch);
  void NoticeLocked(std::string notice);
  void Stall(InFlightBatch& in_flight);
  std::optional<Status> Refusal() const;
  bool HasWork() const;

  const Options options_;
  std::mutex mutex_;
  std::condition_variable work_, closing_;

  // Guarded by mutex_:
  std::array<Copies, 2> queued_;  // Indexed by direction.
  size_t turn_ = 0;               // The direction that was served last.
  std::list<InFlightBatch> in_flight_;
  size_t running_ = 0;
  std::vector<size_t> stalled_;  // The number of stalled batches on each path.
  std::set<size_t> last_resorts_;
  bool closed_ = false;
  std::vector<std::string> notices_;

  std::jthread watchdog_;
};

}  // namespace ucm
