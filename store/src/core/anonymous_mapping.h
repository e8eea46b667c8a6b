// Owns an anonymous memory mapping. It is zeroed and page-aligned, and takes no physical memory
// until it is touched.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>
#include <span>

#include "core/affinity.h"

namespace ucm {

class AnonymousMapping {
 public:
  // Throws std::bad_alloc.
  explicit AnonymousMapping(size_t size) {
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    // Both calls are hints, so their errors are ignored. Huge pages make direct I/O cheaper, and
    // copy-on-write after a fork must not move pinned pages.
    madvise(start, size, MADV_HUGEPAGE);
    madvise(start, size, MADV_DONTFORK);
    bytes_ = {static_cast<std::byte*>(start), size};
    ApplyNumaPolicy(bytes_);
  }
  AnonymousMapping(const AnonymousMapping&) = delete;
  ~AnonymousMapping() { munmap(bytes_.data(), bytes_.size()); }

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

}  // namespace ucm
