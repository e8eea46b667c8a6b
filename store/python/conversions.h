// Conversions between Python's values and the store's types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/variant.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "ucm/address.h"
#include "ucm/task.h"

namespace ucm {

// A Partition, which is a namespace id, a cache group and a shard. A ChunkPartition adds an owner.
using PyPartition = std::variant<std::tuple<nanobind::bytes, uint32_t, uint32_t>,
                                 std::tuple<nanobind::bytes, uint32_t, uint32_t, nanobind::bytes>>;

// Decodes a message as Python decodes file names, because messages quote paths that need not be
// UTF-8.
inline nanobind::str Text(const std::string& text) {
  return nanobind::steal<nanobind::str>(PyUnicode_DecodeFSDefaultAndSize(text.data(), text.size()));
}

template <typename Array>
Array FixedBytes(const nanobind::bytes& bytes, std::string_view what) {
  Array array;
  if (bytes.size() != array.size()) {
    throw std::invalid_argument(std::string(what) + " has " + std::to_string(array.size()) +
                                " bytes, not " + std::to_string(bytes.size()));
  }
  std::memcpy(array.data(), bytes.c_str(), array.size());
  return array;
}

inline Partition ToPartition(const PyPartition& partition) {
  const auto without_owner = [](const auto& fields) {
    return Partition{FixedBytes<NamespaceId>(std::get<0>(fields), "a namespace"),
                     std::get<1>(fields), std::get<2>(fields)};
  };
  Partition converted = std::visit(without_owner, partition);
  if (const auto* fields = std::get_if<1>(&partition)) {
    converted.owner = FixedBytes<OwnerTag>(std::get<3>(*fields), "an owner tag");
  }
  return converted;
}

inline std::vector<Hash> ToHashes(const std::vector<nanobind::bytes>& hashes) {
  std::vector<Hash> converted;
  converted.reserve(hashes.size());
  for (const nanobind::bytes& hash : hashes) converted.push_back(FixedBytes<Hash>(hash, "a hash"));
  return converted;
}

inline std::vector<std::string> ToStrings(const std::vector<nanobind::bytes>& all) {
  std::vector<std::string> strings;
  for (const nanobind::bytes& each : all) strings.emplace_back(each.c_str(), each.size());
  return strings;
}

// The result is capped at a year, which the clock can add to the present without overflowing.
inline Clock::duration Seconds(double seconds) {
  if (!(seconds >= 0)) throw std::invalid_argument("a timeout cannot be negative");
  const std::chrono::duration<double> capped(std::min(seconds, 365 * 86400.0));
  return std::chrono::duration_cast<Clock::duration>(capped);
}

inline std::span<const std::byte> AsSpan(const nanobind::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

}  // namespace ucm
