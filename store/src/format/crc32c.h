// CRC-32C (Castagnoli), as in iSCSI and ext4.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace ucm {

struct Crc32cKernel {
  const char* name;
  uint32_t (*checksum)(std::span<const std::byte>);
};

// Returns the implementations that this CPU can run, fastest first. They all give the same result.
const std::vector<Crc32cKernel>& Crc32cKernels();

inline uint32_t Crc32c(std::span<const std::byte> data) {
  return Crc32cKernels().front().checksum(data);
}

}  // namespace ucm
