#include "stages/posix/capacity/report.h"

#include <charconv>
#include <utility>

#include "format/crc32c.h"

namespace ucm::capacity {
namespace {

constexpr std::string_view kFirstLine = "ucm-adapt lease 1\n";
constexpr std::string_view kChecksumKey = "checksum ";
constexpr size_t kReportBytes = 512;

constexpr std::pair<std::string_view, uint64_t Report::*> kFields[] = {
    {"holder", &Report::holder},
    {"counter", &Report::counter},
    {"capacity_bytes", &Report::capacity_bytes},
    {"largest_capacity_bytes", &Report::largest_capacity_bytes},
    {"limit_bytes", &Report::limit_bytes},
    {"measured", &Report::measured},
    {"used_bytes", &Report::used_bytes},
    {"peak_bytes", &Report::peak_bytes},
    {"cutoff_ns", &Report::cutoff_ns},
    {"room_bytes", &Report::room_bytes},
    {"processes", &Report::processes},
    {"active_processes", &Report::active_processes},
    {"obstacle", &Report::obstacle},
};

std::string ChecksumLine(std::string_view text) {
  return std::string(kChecksumKey) + std::to_string(Crc32c(std::as_bytes(std::span(text)))) + "\n";
}

}  // namespace

std::string Encode(const Report& report) {
  std::string text(kFirstLine);
  for (const auto& [key, field] : kFields) {
    text += std::string(key) + " " + std::to_string(report.*field) + "\n";
  }
  text += ChecksumLine(text);
  text.resize(kReportBytes - 1, ' ');
  return text + "\n";
}

std::optional<Report> Decode(std::string_view text) {
  const size_t end = text.find(kChecksumKey);
  if (!text.starts_with(kFirstLine) || end == text.npos ||
      !text.substr(end).starts_with(ChecksumLine(text.substr(0, end)))) {
    return std::nullopt;
  }
  Report report;
  for (const auto& [key, field] : kFields) {
    const std::string label = "\n" + std::string(key) + " ";
    const size_t found = text.substr(0, end).find(label);
    if (found == text.npos) return std::nullopt;
    const std::string_view rest = text.substr(found + label.size());
    const auto value = ParseNumber(rest.substr(0, rest.find('\n')));
    if (!value) return std::nullopt;
    report.*field = *value;
  }
  return report;
}

std::optional<uint64_t> ParseNumber(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < 0) return std::nullopt;
  return value;
}

}  // namespace ucm::capacity
