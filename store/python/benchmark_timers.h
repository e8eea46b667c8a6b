// Times the store's CPU kernels on one core, for benchmarks, with no I/O or threads in the way.
#pragma once

#include <cstddef>
#include <span>
#include <tuple>

namespace ucm {

// Seconds a round.
double TimeChecksum(std::span<const std::byte> data, size_t rounds);

// For `data` as one block: its file's size, and the seconds to seal and to verify and decode it.
std::tuple<size_t, double, double> TimeCodec(std::span<const std::byte> data, size_t part_size,
                                             size_t element_size, size_t rounds);

}  // namespace ucm
