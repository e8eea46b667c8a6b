// Lossless compression of floating-point KV. Only the top byte of an element, which holds the sign
// and exponent, is predictable. The top bytes go through zstd, and the other bytes are stored as
// they are.
#pragma once

#include <cstddef>
#include <span>

namespace ucm::codec {

constexpr bool Supports(size_t element_size) {
  return element_size == 1 || element_size == 2 || element_size == 4;
}

// Both functions are thread-safe, and in both `to` may overlap `from`.

// Returns the encoded size. If that would not be smaller than `from`, returns 0 and writes nothing.
size_t Encode(std::span<const std::byte> from, size_t element_size, std::byte* to);
// Returns whether `from` was valid, and decoded to exactly `to.size()` bytes.
bool Decode(std::span<const std::byte> from, size_t element_size, std::span<std::byte> to);

}  // namespace ucm::codec
