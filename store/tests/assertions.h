// doctest, with printers for the store's types, matchers for strings, and a polling assertion.
#pragma once

#include <doctest/doctest.h>

#include <array>
#include <atomic>
#include <chrono>
#include <ostream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "ucm/cuda_device.h"
#include "ucm/health.h"
#include "ucm/task.h"

namespace ucm {

// doctest finds these functions by argument-dependent lookup. It would print the enums as numbers.

inline doctest::String toString(Outcome outcome) {
  constexpr std::array kNames = {"kPending", "kOk",      "kMissing", "kDamaged",
                                 "kFailed",  "kExpired", "kDropped", "kCancelled"};
  return kNames.at(static_cast<size_t>(outcome));
}

inline doctest::String toString(Health::State state) {
  return std::array{"kOk", "kFailing", "kStalled"}.at(static_cast<size_t>(state));
}

inline doctest::String toString(CudaCopy path) {
  return std::array{"kAuto", "kPlain", "kBatch", "kKernel"}.at(static_cast<size_t>(path));
}

namespace testing {

doctest::String ElementsToString(const auto& range) {
  using doctest::toString;
  doctest::String text;
  for (const auto& element : range) {
    if (text.size() > 0) text += ", ";
    text += toString(element);
  }
  return "{" + text + "}";
}

// Compares equal to the strings that have `part` at the given position, as in
// `REQUIRE(task->Error() == Containing("timeout"))`.
struct Substring {
  enum Position { kAnywhere, kAtStart, kAtEnd };

  Position position;
  std::string part;

  bool operator==(const std::string& text) const {
    if (position == kAtStart) return text.starts_with(part);
    if (position == kAtEnd) return text.ends_with(part);
    return text.find(part) != text.npos;
  }

  friend std::ostream& operator<<(std::ostream& out, const Substring& s) {
    return out << (s.position == kAtStart ? "" : "...") << s.part
               << (s.position == kAtEnd ? "" : "...");
  }
};

inline Substring Containing(std::string part) { return {Substring::kAnywhere, std::move(part)}; }
inline Substring StartingWith(std::string part) { return {Substring::kAtStart, std::move(part)}; }
inline Substring EndingWith(std::string part) { return {Substring::kAtEnd, std::move(part)}; }

// Polls `condition` for up to 30 s, and returns whether it became true.
template <typename Condition>
bool Eventually(Condition condition) {
  const auto give_up = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > give_up) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace testing
}  // namespace ucm

template <typename T>
struct doctest::StringMaker<std::vector<T>> {
  static String convert(const std::vector<T>& all) { return ucm::testing::ElementsToString(all); }
};

template <typename T, size_t kSize>
struct doctest::StringMaker<std::array<T, kSize>> {
  static String convert(const std::array<T, kSize>& all) {
    return ucm::testing::ElementsToString(all);
  }
};

template <typename T>
struct doctest::StringMaker<std::atomic<T>> {
  static String convert(const std::atomic<T>& value) { return toString(value.load()); }
};

template <typename First, typename Second>
struct doctest::StringMaker<std::pair<First, Second>> {
  static String convert(const std::pair<First, Second>& pair) {
    return "(" + toString(pair.first) + ", " + toString(pair.second) + ")";
  }
};

// Waits for the expression to become true. If it never does, REQUIRE evaluates it once more, and
// prints the values of both sides.
#define REQUIRE_EVENTUALLY(...)                                                         \
  do {                                                                                  \
    if (!::ucm::testing::Eventually([&] { return __VA_ARGS__; })) REQUIRE(__VA_ARGS__); \
  } while (false)
