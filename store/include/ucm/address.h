// The address of a stored chunk: its hash, namespace, cache group, shard and owner.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <cstring>
#include <optional>

namespace ucm {

using NamespaceId = std::array<uint8_t, 16>;
using Hash = std::array<uint8_t, 32>;
using OwnerTag = std::array<uint8_t, 8>;

// The part of an address that all chunks of one request to the store share. `group` is the engine's
// cache group, and `shard` tells apart the ranks that hold different KV for the same tokens.
struct Partition {
  NamespaceId ns{};
  uint32_t group = 0;
  uint32_t shard = 0;
  // If set, the partition is in format 2. Otherwise it is in format 1, where a chunk is one block.
  std::optional<OwnerTag> owner{};

  auto operator<=>(const Partition&) const = default;
};

struct Address {
  Hash hash{};
  Partition partition;

  auto operator<=>(const Address&) const = default;
};

// Hashes an address for unordered containers. Chunk hashes are already uniform, so their first and
// last eight bytes are enough. The owner is left out, because the hash covers the same salt.
struct AddressHash {
  size_t operator()(const Address& address) const noexcept {
    size_t ends[2];
    std::memcpy(&ends[0], &address.hash.front(), sizeof(size_t));
    std::memcpy(&ends[1], &address.hash[address.hash.size() - sizeof(size_t)], sizeof(size_t));
    return ends[0] + 31 * ends[1] + address.partition.shard + 1021 * address.partition.group;
  }
};

// Consecutive blocks of one sequence. `first` is the position of the first of them.
struct Extent {
  size_t first = 0;
  size_t blocks = 1;

  size_t end() const { return first + blocks; }
  bool Contains(Extent other) const { return first <= other.first && other.end() <= end(); }
  auto operator<=>(const Extent&) const = default;
};

}  // namespace ucm
