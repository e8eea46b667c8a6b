// A minimal test runner, so that testing the store needs only the compiler that builds it.
#pragma once

#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

namespace ucm::testing {

bool Register(const char* name, void (*body)());

template <typename Condition>
bool Eventually(Condition condition) {
  const auto give_up = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > give_up) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

template <typename Error, typename Body>
bool Throws(Body body) {
  try {
    body();
  } catch (const Error&) {
    return true;
  }
  return false;
}

}  // namespace ucm::testing

#define TEST(name)                                                     \
  void name();                                                         \
  const bool name##Registered = ::ucm::testing::Register(#name, name); \
  void name()

#define CHECK(...)                                                                           \
  do {                                                                                       \
    if (!(__VA_ARGS__)) {                                                                    \
      throw std::runtime_error(__FILE__ ":" + std::to_string(__LINE__) + ": " #__VA_ARGS__); \
    }                                                                                        \
  } while (false)
