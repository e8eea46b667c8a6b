// Usage: store_tests [SUBSTRING]
#include "harness.h"

#include <cstdio>
#include <map>

namespace ucm::testing {
namespace {

std::map<std::string, void (*)()>& Tests() {
  static std::map<std::string, void (*)()> tests;
  return tests;
}

}  // namespace

bool Register(const char* name, void (*body)()) { return Tests().emplace(name, body).second; }

}  // namespace ucm::testing

int main(int argc, char** argv) {
  int passed = 0, failed = 0;
  for (const auto& [name, body] : ucm::testing::Tests()) {
    if (argc > 1 && name.find(argv[1]) == std::string::npos) continue;
    try {
      body();
      ++passed;
    } catch (const std::exception& error) {
      std::printf("FAILED %s\n  %s\n", name.c_str(), error.what());
      ++failed;
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed == 0 && passed > 0 ? 0 : 1;
}
