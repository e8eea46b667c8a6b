// The address of a stored block: its hash, namespace, cache group and shard.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <cstring>

namespace ucm {

using NamespaceId = std::array<uint8_t, 16>;
using Hash = std::array<uint8_t, 32>;

// The part of an address that all blocks of one request to the store share. `group` is the engine's
// cache group, and `shard` tells apart the ranks that hold different KV for the same tokens.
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

// Hashes an address for unordered containers. Block hashes are already uniform, so their first and
// last eight bytes are enough.
struct AddressHash {
  size_t operator()(const Address& address) const noexcept {
    size_t ends[2];
    std::memcpy(&ends[0], &address.hash.front(), sizeof(size_t));
    std::memcpy(&ends[1], &address.hash[address.hash.size() - sizeof(size_t)], sizeof(size_t));
    return ends[0] + 31 * ends[1] + address.partition.shard + 1021 * address.partition.group;
  }
};

}  // namespace ucm
