// The copies that wait for an accelerator, gathered into batches, each of which has a deadline.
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

// Blocks that share one stream and one wait. No block is held back to fill a batch: it is whatever
// has gathered while the streams were busy.
struct CopyBatch {
  Device::Direction direction;
  std::vector<Device::Run> runs{};
  size_t path = 0;
};

// A copy cannot be withdrawn from an accelerator. So a batch that is past its deadline *stalls*:
// its blocks fail, its memory stays held, and its path gets no more work until it has ended. From
// then on that path is a last resort, as is one that fails where another succeeds. Thread-safe.
class CopyQueue {
 public:
  // About a third of a millisecond on PCIe 5, which hides the cost of a wait.
  static constexpr size_t kBatchBytes = 16 << 20;
  static constexpr size_t kBatchRuns = 4096;

  struct Options {
    std::vector<std::string> paths;  // the ways to copy, by name
    size_t streams;                  // the batches that may run at once, not counting stalled ones
    Clock::duration timeout;
    // The paths for a batch, best first. It has to name them all.
    std::function<std::span<const size_t>(const CopyBatch&)> fallback_order;
  };

  // Throws std::runtime_error if it cannot start its thread.
  explicit CopyQueue(Options options);
  // Every batch must have ended.
  ~CopyQueue() { Close(); }

  void Push(Device::Direction direction, std::unique_ptr<Device::Copy> copy);
  // Waits for a batch, which is valid until End(). Null once the queue is closed.
  const CopyBatch* Take();
  // These two are for when nothing of the batch is in flight any more.

  // Gives a batch that has failed another path to try. Returns false if there is none.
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
    std::map<size_t, std::string> errors{};  // by the path that gave each
  };

  void Fill(InFlightBatch& in_flight);
  bool Route(InFlightBatch& in_flight);
  std::list<InFlightBatch>::iterator Find(const CopyBatch& batch);
  void NoticeLocked(std::string notice);
  void Watch();
  void Stall(InFlightBatch& in_flight);
  std::optional<Status> Refusal() const;
  static void Refuse(std::array<Copies, 2> refused, Status status);
  bool HasWork() const;

  const Options options_;
  std::mutex mutex_;
  std::condition_variable work_, closing_;
  std::array<Copies, 2> queued_;  // by direction
  size_t turn_ = 0;               // the direction that was served last
  std::list<InFlightBatch> in_flight_;
  size_t running_ = 0;
  std::vector<size_t> stalled_;  // by path
  std::set<size_t> last_resorts_;
  bool closed_ = false;
  std::vector<std::string> notices_;
  std::jthread watchdog_;
};

}  // namespace ucm
