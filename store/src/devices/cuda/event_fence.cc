#include "devices/cuda/event_fence.h"

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <thread>

namespace ucm::cuda {
namespace {

constexpr Clock::duration kShortestPause = std::chrono::microseconds(20);
constexpr Clock::duration kLongestPause = std::chrono::milliseconds(1);

// The fence polls its event, because cuEventSynchronize has no deadline and cannot be cancelled.
class EventFence final : public Fence {
 public:
  EventFence(std::shared_ptr<Gpu> gpu, Stream stream) : gpu_(std::move(gpu)) {
    int capturing = 0;
    try {
      const Gpu::Scope scope(*gpu_);
      UCM_CUDA(gpu_->driver, cuStreamIsCapturing, stream, &capturing);
      if (!capturing) {
        event_ = gpu_->NewEvent();
        UCM_CUDA(gpu_->driver, cuEventRecord, event_.get(), stream);
      }
    } catch (const std::runtime_error& error) {
      answer_ = {Outcome::kFailed, error.what()};
    }
    if (capturing) throw std::runtime_error("a transfer cannot start on a stream under capture");
  }

  Status Wait(const std::function<bool()>& wanted) override {
    for (const auto began = Clock::now();;) {
      if (const auto answer = Poll()) return *answer;
      if (!wanted()) return {Outcome::kCancelled};
      // The pause grows with the wait, so the wait is at most an eighth longer than the compute.
      const auto pause = (Clock::now() - began) / 8;
      std::this_thread::sleep_for(std::clamp(pause, kShortestPause, kLongestPause));
    }
  }

 private:
  // Every block of a transfer polls the same fence, so the result is cached once the event has
  // completed.
  std::optional<Status> Poll() {
    std::lock_guard lock(mutex_);
    if (answer_) return answer_;
    try {
      const Gpu::Scope scope(*gpu_);
      const Result result = gpu_->driver.cuEventQuery(event_.get());
      if (result == kNotReady) return std::nullopt;
      gpu_->driver.Check("cuEventQuery", result);
      answer_ = Status{};
    } catch (const std::runtime_error& error) {
      answer_ = {Outcome::kFailed, error.what()};
    }
    return answer_;
  }

  const std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<EventTag> event_;
  std::mutex mutex_;

  // Guarded by mutex_:
  std::optional<Status> answer_;
};

}  // namespace

std::shared_ptr<Fence> RecordFence(std::shared_ptr<Gpu> gpu, Stream stream) {
  return std::make_shared<EventFence>(std::move(gpu), stream);
}

}  // namespace ucm::cuda
