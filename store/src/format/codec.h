// Lossless compression of floating-point KV. Only the top byte of an element, with its sign and
// exponent, is predictable: it goes through zstd's entropy coder, and the rest is kept as it is.
#pragma once

#include <cstddef>
#include <span>

namespace ucm::codec {

constexpr bool Supports(size_t element_size) {
  return element_size == 1 || element_size == 2 || element_size == 4;
}

// In both, `to` may overlap `from`.

// Returns the encoded size, or 0, with nothing written, if that would be no smaller.
size_t Encode(std::span<const std::byte> from, size_t element_size, std::byte* to);
// Returns whether `from` decoded to exactly `to`.
bool Decode(std::span<const std::byte> from, size_t element_size, std::span<std::byte> to);

}  // namespace ucm::codec
