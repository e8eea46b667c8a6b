#include "devices/cuda/copy_paths.h"

#include <algorithm>
#include <numeric>

#include "devices/deadline.h"

namespace ucm::cuda {
namespace {

// With at most kFewRuns runs, or with runs of at least kLargeRun bytes, the overhead of one call
// for each run is negligible. Such a batch tries plain copies first.
constexpr size_t kFewRuns = 4;
constexpr size_t kLargeRun = 256 << 10;

// Runs one self-test under the start-up deadline. Unavailable passes through unchanged, and any
// other error gets the path's name.
TestedPath Test(const std::shared_ptr<Gpu>& gpu, CudaCopy path, const CudaOptions& options) {
  const size_t page_bytes = options.copy == CudaCopy::kAuto ? options.page_bytes : 0;
  try {
    return WithDeadline(options.start_up_timeout, [=] { return SelfTest(gpu, path, page_bytes); });
  } catch (const Unavailable&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string("the self-test of ") + NameOf(path) +
                             " copies failed: " + error.what());
  }
}

}  // namespace

CopyPaths::CopyPaths(const std::shared_ptr<Gpu>& gpu, const CudaOptions& options) {
  const TestedPath plain = Test(gpu, CudaCopy::kPlain, options);
  if (!plain.caveat.empty()) warnings_.push_back(plain.caveat);
  if (options.copy == CudaCopy::kAuto) {
    for (const CudaCopy path : {CudaCopy::kBatch, CudaCopy::kKernel}) {
      try {
        paths_.push_back(Test(gpu, path, options));
      } catch (const Unavailable& reason) {
        unavailable_ += std::string(" (") + reason.what() + ")";
      } catch (const std::runtime_error& error) {
        warnings_.push_back(std::string(error.what()) + "; going on without them");
      }
    }
    paths_.push_back(plain);
  } else {
    paths_.push_back(options.copy == CudaCopy::kPlain ? plain : Test(gpu, options.copy, options));
  }

  by_direction_ = {OrderByTime(Device::Direction::kToEngine),
                   OrderByTime(Device::Direction::kFromEngine)};
  plain_first_.resize(paths_.size());
  std::iota(plain_first_.begin(), plain_first_.end(), 0);
  std::ranges::rotate(plain_first_, plain_first_.end() - 1);
}

// The order of preference is batch, kernel, plain. A later path overtakes an earlier one only if it
// is 10% quicker, because the kernel takes multiprocessors from the model, and plain copies compete
// with the model's launches for the driver's lock.
std::vector<size_t> CopyPaths::OrderByTime(Device::Direction direction) const {
  const auto time = [&](size_t path) { return paths_[path].time[static_cast<size_t>(direction)]; };
  std::vector<size_t> order;
  for (size_t path = 0; path < paths_.size(); ++path) {
    const auto slower = [&](size_t other) { return 10 * time(path) < 9 * time(other); };
    order.insert(std::ranges::find_if(order, slower), path);
  }
  return order;
}

std::span<const size_t> CopyPaths::FallbackOrder(const CopyBatch& batch) const {
  const auto is_large = [](const Device::Run& run) { return run.size >= kLargeRun; };
  if (batch.runs.size() <= kFewRuns || std::ranges::all_of(batch.runs, is_large)) {
    return plain_first_;
  }
  return by_direction_[static_cast<size_t>(batch.direction)];
}

Kernel CopyPaths::kernel() const {
  const auto tested = std::ranges::find(paths_, CudaCopy::kKernel, &TestedPath::path);
  return tested == paths_.end() ? Kernel{} : tested->kernel;
}

std::string CopyPaths::Describe() const {
  const std::string loads = NameOf(paths_[by_direction_[0].front()].path);
  const std::string saves = NameOf(paths_[by_direction_[1].front()].path);
  return loads + " copies" + (loads == saves ? "" : " to load and " + saves + " copies to save") +
         unavailable_;
}

}  // namespace ucm::cuda
