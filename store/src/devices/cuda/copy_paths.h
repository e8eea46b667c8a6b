// The copy paths that passed the self-test, and the order in which a batch tries them.
#pragma once

#include "devices/copy_queue.h"
#include "devices/cuda/self_test.h"

namespace ucm::cuda {

// The object is immutable after construction, and so thread-safe.
class CopyPaths {
 public:
  // Runs the self-test of plain copies, and then of the forced path or, for kAuto, of the other two
  // paths. Throws as NewCudaDevice() does.
  CopyPaths(const std::shared_ptr<Gpu>& gpu, const CudaOptions& options);

  std::span<const TestedPath> paths() const { return paths_; }
  // Returns indices into paths(), with the best path for this batch first.
  std::span<const size_t> FallbackOrder(const CopyBatch& batch) const;
  // The result is empty unless the kernel path passed its self-test.
  Kernel kernel() const;

  std::string Describe() const;
  // Warnings about what should have worked in the self-tests, but failed.
  std::span<const std::string> warnings() const { return warnings_; }

 private:
  std::vector<size_t> OrderByTime(Device::Direction direction) const;

  std::vector<TestedPath> paths_;
  std::array<std::vector<size_t>, 2> by_direction_;
  std::vector<size_t> plain_first_;
  std::string unavailable_;
  std::vector<std::string> warnings_;
};

}  // namespace ucm::cuda
