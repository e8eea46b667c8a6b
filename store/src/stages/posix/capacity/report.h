// The content of the lease file: who collects, and what the writers need to know about the store.
// docs/format.md is the specification.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace ucm::capacity {

// No report gives the writers more room than this share of the capacity.
inline constexpr double kMaxRoom = 0.05;

struct Report {
  // Why the collector cannot make room.
  enum Obstacle : uint64_t { kNone, kNoSpace, kCannotEvict };

  uint64_t holder = 0;  // The collector's id, or 0 once it has given the lease up.
  uint64_t counter = 0;
  // The smallest and the largest capacity of the running processes, or 0 if none has one.
  uint64_t capacity_bytes = 0;
  uint64_t largest_capacity_bytes = 0;
  // The size that the store is kept at. It is below the capacity if the disk is short of space.
  uint64_t limit_bytes = 0;
  uint64_t measured = 0;  // 0 while `used_bytes` is an assumption, and then 1.
  uint64_t used_bytes = 0;
  uint64_t peak_bytes = 0;  // The store's recent peak, which bounds how far it shrinks.
  // The time of the next file to be evicted, or 0 if there is none.
  uint64_t cutoff_ns = 0;
  // What all processes together may write beyond `used_bytes`.
  uint64_t room_bytes = 0;
  uint64_t processes = 0;
  uint64_t active_processes = 0;  // Those that have written within the lease's timeout.
  uint64_t obstacle = kNone;

  bool operator==(const Report&) const = default;
};

// The text always has the same length, so that rewriting it needs no new space on a full disk.
std::string Encode(const Report& report);
// Returns nothing for a text that is torn or is not a report. Unknown fields are ignored.
std::optional<Report> Decode(std::string_view text);

// Parses a decimal number that is below 2^63 and fills the whole text.
std::optional<uint64_t> ParseNumber(std::string_view text);

}  // namespace ucm::capacity
