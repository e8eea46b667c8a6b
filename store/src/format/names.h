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

// A lookup spends much of its time on names. So each is built in one string, by appending.

inline void AppendHex(std::string& text, std::span<const uint8_t> bytes) {
  text.resize(text.size() + 2 * bytes.size());
  for (char* digit = text.data() + text.size() - 2 * bytes.size(); const uint8_t byte : bytes) {
    *digit++ = "0123456789abcdef"[byte >> 4];
    *digit++ = "0123456789abcdef"[byte & 15];
  }
}

inline void AppendNamespacePath(std::string& path, const Partition& partition) {
  path.append(partition.owner ? kTopV2 : kTopV1).push_back('/');
  AppendHex(path, partition.ns);
}

inline void AppendChunkName(std::string& path, const Address& address) {
  const auto& [ns, group, shard, owner] = address.partition;
  AppendHex(path, address.hash);
  for (const auto number : {group, shard}) (path += '.') += std::to_string(number);
  if (owner) AppendHex(path += '.', *owner);
}

inline std::string Hex(std::span<const uint8_t> bytes) {
  std::string text;
  AppendHex(text, bytes);
  return text;
}

inline std::string ChunkName(const Address& address) {
  std::string name;
  AppendChunkName(name, address);
  return name;
}

// The key of a chunk in a store that has no directories.
inline std::string ChunkKey(const Address& address) {
  std::string key;
  AppendNamespacePath(key, address.partition);
  AppendChunkName(key += '/', address);
  return key;
}

inline std::string BlockPath(const std::string& root, const Address& address) {
  constexpr size_t kRoomBelowRoot = 192;
  std::string path;
  path.reserve(root.size() + kRoomBelowRoot);
  AppendNamespacePath((path += root) += '/', address.partition);
  path += '/';
  path.append(Hex(std::span(address.hash).first(kFanDigits)), 0, kFanDigits);
  AppendChunkName(path += '/', address);
  return path;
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
