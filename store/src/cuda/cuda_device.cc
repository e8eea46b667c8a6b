#include "ucm/cuda_device.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <random>
#include <stdexcept>
#include <vector>

#include "cuda/copy_kernel.h"
#include "cuda/lane.h"

namespace ucm::cuda {
namespace {

// Up to this many runs, or from this size on, the cost of a call does not show.
constexpr size_t kFewRuns = 4;
constexpr size_t kLargeRun = 256 << 10;

const char* NameOf(CudaCopy path) {
  return path == CudaCopy::kBatch ? "batch" : path == CudaCopy::kKernel ? "kernel" : "plain";
}

template <typename Work>
Status InScope(const Gpu& gpu, Work work) {
  try {
    const Gpu::Scope scope(gpu);
    work();
    return {};
  } catch (const std::runtime_error& error) {
    return {Outcome::kFailed, error.what()};
  }
}

class EventFence final : public Fence {
 public:
  EventFence(std::shared_ptr<Gpu> gpu, std::shared_ptr<EventTag> event)
      : gpu_(std::move(gpu)), event_(std::move(event)) {}

  Status Wait() override {
    return InScope(*gpu_, [&] { UCM_CUDA(gpu_->driver, cuEventSynchronize, event_.get()); });
  }

 private:
  const std::shared_ptr<Gpu> gpu_;
  const std::shared_ptr<EventTag> event_;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const CudaOptions& options)
      : options_(options), gpu_(std::make_shared<Gpu>(options.ordinal)) {
    const Gpu::Scope scope(*gpu_);
    const Function kernel = ChoosePath();
    for (size_t i = 0; i < options.streams; ++i)
      idle_.push_back(&lanes_.emplace_back(*gpu_, kernel));
    SelfTest();
  }

  Status Copy(Direction direction, std::span<const Run> runs) override {
    std::unique_lock lock(mutex_);
    const auto pinned = PinnedAround(runs.front().buffer);
    if (!pinned) return {Outcome::kFailed, "a buffer has not been pinned"};
    lane_free_.wait(lock, [this] { return !idle_.empty(); });
    Lane* lane = idle_.back();
    idle_.pop_back();
    lock.unlock();

    const Status status =
        InScope(*gpu_, [&] { lane->Copy(PathFor(runs), direction, runs, *pinned); });

    lock.lock();
    idle_.push_back(lane);
    lane_free_.notify_one();
    return status;
  }

  std::shared_ptr<void> Pin(std::span<std::byte> buffers) override {
    const Gpu::Scope scope(*gpu_);
    const auto pinned = gpu_->Pin(buffers);
    std::lock_guard lock(mutex_);
    std::erase_if(pinned_, [](const auto& each) { return each.expired(); });
    pinned_.push_back(pinned);
    return std::const_pointer_cast<Gpu::Pinned>(pinned);
  }

  std::shared_ptr<Fence> Mark(uintptr_t handle) override {
    const Gpu::Scope scope(*gpu_);
    const auto stream = reinterpret_cast<Stream>(handle);
    int capturing = 0;
    UCM_CUDA(gpu_->driver, cuStreamIsCapturing, stream, &capturing);
    if (capturing) throw std::runtime_error("a transfer cannot start on a stream under capture");
    auto event = gpu_->NewEvent();
    UCM_CUDA(gpu_->driver, cuEventRecord, event.get(), stream);
    return std::make_shared<EventFence>(gpu_, std::move(event));
  }

  std::string Describe() const override {
    return "cuda:" + std::to_string(options_.ordinal) + ", " + NameOf(path_) + " copies" + note_;
  }

 private:
  // Sets the path for many small runs. Returns the kernel, if that is the one.
  Function ChoosePath() {
    const Driver& driver = gpu_->driver;
    const bool can_batch = driver.batch_v12 || driver.batch_v13;
    path_ = options_.copy;
    if (path_ == CudaCopy::kAuto) path_ = can_batch ? CudaCopy::kBatch : CudaCopy::kKernel;
    if (path_ == CudaCopy::kBatch && !can_batch) {
      throw std::runtime_error("batched copies need a driver for CUDA 12.8 or later");
    }
    if (path_ != CudaCopy::kKernel) return nullptr;
    try {
      if (!kKernelPtx) throw std::runtime_error("ucm-adapt was built without nvcc");
      module_ = gpu_->LoadModule(kKernelPtx);
      Function kernel;
      UCM_CUDA(driver, cuModuleGetFunction, &kernel, module_.get(), kKernelName);
      return kernel;
    } catch (const std::runtime_error& error) {
      const std::string reason = std::string("there is no copy kernel: ") + error.what();
      if (options_.copy != CudaCopy::kAuto) throw std::runtime_error(reason);
      path_ = CudaCopy::kPlain;
      note_ = " (" + reason + ")";
      return nullptr;
    }
  }

  CudaCopy PathFor(std::span<const Run> runs) const {
    if (options_.copy != CudaCopy::kAuto) return path_;
    const bool large = std::ranges::all_of(runs, [](auto run) { return run.size >= kLargeRun; });
    return runs.size() <= kFewRuns || large ? CudaCopy::kPlain : path_;
  }

  std::shared_ptr<const Gpu::Pinned> PinnedAround(const std::byte* address) const {
    for (const auto& each : pinned_) {
      const auto pinned = each.lock();
      if (pinned && std::less_equal()(pinned->host.data(), address) &&
          std::less()(address, pinned->host.data() + pinned->host.size())) {
        return pinned;
      }
    }
    return nullptr;
  }

  // Crosses the chosen path with plain copies, so that a fault cannot undo itself on the way back.
  void SelfTest() {
    constexpr size_t kSize = 64 << 10;
    const auto scratch = gpu_->Allocate(kSize);
    const Pages host(2 * kSize);
    const auto pinned = gpu_->Pin(host.bytes());
    const auto sent = host.bytes().first(kSize), received = host.bytes().last(kSize);

    std::minstd_rand random(1);
    for (const auto& [in, out] : {std::pair(path_, CudaCopy::kPlain), {CudaCopy::kPlain, path_}}) {
      std::ranges::generate(sent, [&] { return static_cast<std::byte>(random()); });
      std::vector<Run> runs;
      size_t at = 0;
      for (size_t size : {16384, 4111, 1, 20000, 7, 9, 25024}) {
        runs.push_back({static_cast<uintptr_t>(*scratch + at), &sent[at], size});
        at += size;
      }
      lanes_.front().Copy(in, Direction::kToEngine, runs, *pinned);
      for (Run& run : runs) run.buffer += kSize;
      lanes_.back().Copy(out, Direction::kFromEngine, runs, *pinned);
      if (!std::ranges::equal(sent, received)) {
        throw std::runtime_error(std::string("the self-test of ") + NameOf(path_) +
                                 " copies got other bytes back than it sent");
      }
    }
  }

  const CudaOptions options_;
  const std::shared_ptr<Gpu> gpu_;
  CudaCopy path_;
  std::string note_;
  std::shared_ptr<ModuleTag> module_;
  std::deque<Lane> lanes_;

  std::mutex mutex_;
  std::condition_variable lane_free_;
  std::vector<Lane*> idle_;
  std::vector<std::weak_ptr<const Gpu::Pinned>> pinned_;
};

}  // namespace
}  // namespace ucm::cuda

std::shared_ptr<ucm::Device> ucm::NewCudaDevice(const CudaOptions& options) {
  if (options.streams == 0) throw std::invalid_argument("a CUDA device needs a stream");
  return std::make_shared<cuda::CudaDevice>(options);
}
