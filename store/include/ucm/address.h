// What names a stored block.
#pragma once

#include <array>
#include <compare>
#include <cstdint>

namespace ucm {

using NamespaceId = std::array<uint8_t, 16>;
using Hash = std::array<uint8_t, 32>;

// The part of an address that the blocks of one batch share.
struct Partition {
  NamespaceId ns{};
  uint32_t group = 0;
  uint32_t shard = 0;

  auto operator<=>(const Partition&) const = default;
};

struct Address {
  Hash hash{};
  Partition partition;

  auto operator<=>(const Address&) const = default;
};

}  // namespace ucm
