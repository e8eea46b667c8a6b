// The alignment that direct I/O requires of buffers, offsets and lengths.
#pragma once

#include <cstddef>

namespace ucm {

inline constexpr size_t kAlignment = 4096;

constexpr size_t AlignDown(size_t size) { return size / kAlignment * kAlignment; }
constexpr size_t AlignUp(size_t size) { return AlignDown(size + kAlignment - 1); }

}  // namespace ucm
