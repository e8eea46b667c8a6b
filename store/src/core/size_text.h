// Formats a number of bytes for a message.
#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <string>

namespace ucm {

// Returns a text such as "500 GiB" or "1.5 MiB", with up to six significant digits. GiB is the
// largest unit, because it is that of the settings.
inline std::string SizeText(uint64_t bytes) {
  constexpr std::array kUnits = {"bytes", "KiB", "MiB", "GiB"};
  auto size = static_cast<double>(bytes);
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  std::array<char, 32> text;
  std::snprintf(text.data(), text.size(), "%.6g %s", size, kUnits[unit]);
  return text.data();
}

}  // namespace ucm
