// The copy paths that passed the self-test, and the order in which to use them.
#pragma once

#include "devices/copy_queue.h"
#include "devices/cuda/self_test.h"

namespace ucm::cuda {

class CopyPaths {
 public:
  // Tests batched copies, the kernel and plain copies, or the forced path. Throws as
  // NewCudaDevice() does.
  CopyPaths(const std::shared_ptr<Gpu>& gpu, const CudaOptions& options);

  std::span<const TestedPath> paths() const { return paths_; }
  // Indices into paths(), best first.
  std::span<const size_t> FallbackOrder(const CopyBatch& batch) const;
  // Empty unless that path passed.
  Kernel kernel() const;

  std::string Describe() const;
  // Of the paths that should have worked, and did not.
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
