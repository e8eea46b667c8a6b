#include "ucm/cuda_device.h"

#include <deque>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "core/thread_pool.h"
#include "devices/cuda/copy_paths.h"
#include "devices/cuda/event_fence.h"
#include "devices/deadline.h"

namespace ucm::cuda {
namespace {

// Runs the queue's batches on the copy streams. The copy threads share this object, because a
// stalled thread outlives the device.
class CopyExecutor {
 public:
  CopyExecutor(const std::shared_ptr<Gpu>& gpu, const CudaOptions& options)
      : copy_paths(gpu, options),
        pins(std::make_shared<PinTable>(gpu, options.pin_piece_bytes, options.start_up_timeout)),
        queue({PathNames(), options.streams, options.timeout,
               [this](const CopyBatch& batch) { return copy_paths.FallbackOrder(batch); }}),
        gpu_(gpu) {
    // A stalled batch keeps its stream, so there is a full set of streams for each path.
    const size_t count = options.streams * copy_paths.paths().size();
    idle_ = WithDeadline(options.start_up_timeout, [gpu, count, kernel = copy_paths.kernel()] {
      const Gpu::Scope scope(*gpu);
      std::vector<std::unique_ptr<CopyStream>> streams;
      while (streams.size() < count) streams.push_back(std::make_unique<CopyStream>(*gpu, kernel));
      return streams;
    });
    for (const std::string& warning : copy_paths.warnings()) queue.Notice(warning);
  }

  // The loop of a copy thread. There are as many threads as streams, so a thread always finds an
  // idle stream.
  void Serve() {
    while (const CopyBatch* batch = queue.Take()) {
      auto stream = AcquireStream();
      Status status = Run(*stream, *batch);
      while (!status.ok() && queue.Reroute(*batch, status.error)) status = Run(*stream, *batch);
      ReleaseStream(std::move(stream));
      queue.End(*batch, status);
    }
  }

  const CopyPaths copy_paths;
  const std::shared_ptr<PinTable> pins;
  CopyQueue queue;

 private:
  std::vector<std::string> PathNames() const {
    std::vector<std::string> names;
    for (const TestedPath& tested : copy_paths.paths()) names.push_back(NameOf(tested.path));
    return names;
  }

  Status Run(CopyStream& stream, const CopyBatch& batch) {
    try {
      const Gpu::Scope scope(*gpu_);
      stream.Copy(copy_paths.paths()[batch.path].path, batch.direction, pins->Sort(batch.runs));
      return {};
    } catch (const std::exception& error) {
      return {Outcome::kFailed, error.what()};
    }
  }

  // Takes the most recently used stream, so that the spare streams stay unused.
  std::unique_ptr<CopyStream> AcquireStream() {
    std::lock_guard lock(mutex_);
    auto stream = std::move(idle_.back());
    idle_.pop_back();
    return stream;
  }

  void ReleaseStream(std::unique_ptr<CopyStream> stream) {
    std::lock_guard lock(mutex_);
    idle_.push_back(std::move(stream));
  }

  const std::shared_ptr<Gpu> gpu_;
  std::mutex mutex_;

  // Guarded by mutex_:
  std::vector<std::unique_ptr<CopyStream>> idle_;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const CudaOptions& options)
      : name_("cuda:" + std::to_string(options.ordinal)),
        gpu_(WithDeadline(
            options.start_up_timeout,
            [options] { return std::make_shared<Gpu>(options.ordinal, options.timeout); })),
        executor_(std::make_shared<CopyExecutor>(gpu_, options)),
        stream_count_(options.streams * executor_->copy_paths.paths().size()),
        threads_("ucm-cuda", stream_count_, stream_count_) {
    for (size_t stream = 0; stream < stream_count_; ++stream) {
      if (threads_.Submit([executor = executor_] { executor->Serve(); })) continue;
      executor_->queue.Close();
      throw std::runtime_error("cannot start a thread");
    }
  }

  ~CudaDevice() override { executor_->queue.Close(); }

  void Submit(Direction direction, std::unique_ptr<Copy> copy) override {
    executor_->queue.Push(direction, std::move(copy));
  }

  std::shared_ptr<void> Pin(std::span<std::byte> buffers, std::shared_ptr<void> owner) override {
    PinTable::Result result = executor_->pins->Pin(buffers, std::move(owner));
    if (!result.failure.empty()) {
      executor_->queue.Notice("pinned only " + std::to_string(result.pinned_bytes >> 20) + " of " +
                              std::to_string(buffers.size() >> 20) + " MiB of host memory for " +
                              name_ + " (" + result.failure + "); copies through the rest are " +
                              "slower, which a lower cache_buffer_capacity_gb avoids");
    }
    return std::move(result.pins);
  }

  Pinning pinning() const override { return executor_->pins->totals(); }

  std::shared_ptr<Fence> Mark(uintptr_t stream) override {
    return RecordFence(gpu_, reinterpret_cast<Stream>(stream));
  }

  std::string Describe() const override { return name_ + ", " + executor_->copy_paths.Describe(); }
  std::vector<std::string> TakeNotices() override { return executor_->queue.TakeNotices(); }

 private:
  const std::string name_;
  const std::shared_ptr<Gpu> gpu_;
  const std::shared_ptr<CopyExecutor> executor_;
  const size_t stream_count_;
  ThreadPool threads_;
};

}  // namespace
}  // namespace ucm::cuda

std::shared_ptr<ucm::Device> ucm::NewCudaDevice(const CudaOptions& options) {
  if (options.streams == 0) throw std::invalid_argument("a CUDA device needs a stream");
  if (options.timeout <= Clock::duration::zero() || options.pin_piece_bytes == 0) {
    throw std::invalid_argument("a CUDA device needs a timeout and a size to pin in");
  }
  return std::make_shared<cuda::CudaDevice>(options);
}
