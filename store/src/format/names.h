// The names of the store's files and directories. docs/format.md is the specification.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "ucm/address.h"

namespace ucm::names {

inline constexpr std::string_view kTopV1 = "ucm-adapt-v1";
inline constexpr std::string_view kTopV2 = "ucm-adapt-v2";
inline constexpr std::array kTops{kTopV1, kTopV2};
inline constexpr std::string_view kTemporaryPrefix = ".tmp-";
// The leading hex digits of a chunk's hash that name its fan-out directory.
inline constexpr size_t kFanDigits = 3;
inline constexpr size_t kRandomBytes = 16;
// A temporary file older than this was abandoned by its writer. An hour is far longer than any
// write, and than the skew between hosts' clocks.
inline constexpr std::chrono::nanoseconds kAbandonedAfter = std::chrono::hours(1);

inline std::string Hex(std::span<const uint8_t> bytes) {
  std::string text(2 * bytes.size(), '0');
  for (char* digit = text.data(); const uint8_t byte : bytes) {
    *digit++ = "0123456789abcdef"[byte >> 4];
    *digit++ = "0123456789abcdef"[byte & 15];
  }
  return text;
}

// The path of the partition's namespace, relative to a root.
inline std::string NamespacePath(const Partition& partition) {
  return std::string(partition.owner ? kTopV2 : kTopV1) + "/" + Hex(partition.ns);
}

inline std::string ChunkName(const Address& address) {
  const auto& [ns, group, shard, owner] = address.partition;
  return Hex(address.hash) + "." + std::to_string(group) + "." + std::to_string(shard) +
         (owner ? "." + Hex(*owner) : "");
}

inline std::string BlockPath(const std::string& root, const Address& address) {
  const std::string name = ChunkName(address);
  return root + "/" + NamespacePath(address.partition) + "/" + name.substr(0, kFanDigits) + "/" +
         name;
}

inline std::string Parent(const std::string& path) { return path.substr(0, path.rfind('/')); }

inline bool IsHex(std::string_view name, size_t digits) {
  return name.size() == digits && name.find_first_not_of("0123456789abcdef") == name.npos;
}

inline bool IsNamespace(std::string_view name) { return IsHex(name, 2 * sizeof(NamespaceId)); }

inline bool IsTemporary(std::string_view name) {
  return name.starts_with(kTemporaryPrefix) &&
         IsHex(name.substr(kTemporaryPrefix.size()), 2 * kRandomBytes);
}

// Returns whether `name` has the form HASH.GROUP.SHARD, with a hash that starts with `prefix`.
inline bool IsBlock(std::string_view name, std::string_view prefix) {
  constexpr size_t kDigits = 2 * sizeof(Hash);
  if (!name.starts_with(prefix) || !IsHex(name.substr(0, kDigits), kDigits)) return false;
  const std::string_view numbers = name.substr(kDigits);
  return numbers.starts_with('.') && !numbers.ends_with('.') && numbers.find("..") == name.npos &&
         std::ranges::count(numbers, '.') == 2 &&
         numbers.find_first_not_of(".0123456789") == name.npos;
}

// Returns whether `name` has the form HASH.GROUP.SHARD.OWNER, with a hash that starts with
// `prefix`.
inline bool IsChunk(std::string_view name, std::string_view prefix) {
  const size_t dot = name.rfind('.');
  return dot != name.npos && IsHex(name.substr(dot + 1), 2 * sizeof(OwnerTag)) &&
         IsBlock(name.substr(0, dot), prefix);
}

// Returns whether `name` is that of a stored file, in the format whose directory is `top`.
inline bool IsStored(std::string_view top, std::string_view name, std::string_view prefix) {
  return top == kTopV2 ? IsChunk(name, prefix) : IsBlock(name, prefix);
}

// REQUIRES: `text` has two hex digits for each byte.
template <typename Bytes>
Bytes FromHex(std::string_view text) {
  Bytes bytes{};
  for (size_t i = 0; i < bytes.size(); ++i)
    std::from_chars(&text[2 * i], &text[2 * i] + 2, bytes[i], 16);
  return bytes;
}

// Returns the address of a stored file, or nothing if ChunkName() would never give that name.
inline std::optional<Address> ParseStored(std::string_view top, const NamespaceId& ns,
                                          std::string_view name, std::string_view prefix) {
  if (!IsStored(top, name, prefix)) return std::nullopt;
  Address address{FromHex<Hash>(name), {ns}};
  const char* end = name.data() + name.size();
  const char* next = std::from_chars(&name[2 * sizeof(Hash) + 1], end, address.partition.group).ptr;
  next = std::from_chars(next + 1, end, address.partition.shard).ptr;
  if (top == kTopV2) address.partition.owner = FromHex<OwnerTag>({next + 1, end});
  return ChunkName(address) == name ? std::optional(address) : std::nullopt;
}

}  // namespace ucm::names
