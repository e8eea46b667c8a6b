#include "devices/streaming_copy.h"

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ucm {

#if defined(__x86_64__)

namespace {

constexpr size_t kCacheLine = 64, kPrefetchedPage = 4096;
// In a shorter copy, the partial lines at its ends would cost more than streaming saves.
constexpr size_t kShortestStream = 1024;

__attribute__((target("avx"))) void StreamLine(std::byte* to, const std::byte* from) {
  auto* target = reinterpret_cast<__m256i*>(to);
  const auto* source = reinterpret_cast<const __m256i*>(from);
  _mm256_stream_si256(target, _mm256_loadu_si256(source));
  _mm256_stream_si256(target + 1, _mm256_loadu_si256(source + 1));
}

// `to` and `size` are multiples of a line.
__attribute__((target("avx"))) void StreamLines(std::byte* to, const std::byte* from, size_t size) {
  size_t done = 0;
  // The CPU prefetches within each page by itself, so two pages at a time keep more reads in
  // flight.
  for (; done + 2 * kPrefetchedPage <= size; done += 2 * kPrefetchedPage) {
    for (size_t at = done; at < done + kPrefetchedPage; at += kCacheLine) {
      StreamLine(to + at, from + at);
      StreamLine(to + at + kPrefetchedPage, from + at + kPrefetchedPage);
    }
  }
  for (; done < size; done += kCacheLine) StreamLine(to + done, from + done);
}

}  // namespace

void StreamingCopy(std::byte* to, const std::byte* from, size_t size) {
  if (size < kShortestStream || !__builtin_cpu_supports("avx")) {
    std::memcpy(to, from, size);
    return;
  }
  const size_t begin = -reinterpret_cast<uintptr_t>(to) % kCacheLine;
  const size_t end = size - (size - begin) % kCacheLine;
  std::memcpy(to, from, begin);
  StreamLines(to + begin, from + begin, end - begin);
  std::memcpy(to + end, from + end, size - end);
}

void FinishStreamingCopies() { _mm_sfence(); }

#else

void StreamingCopy(std::byte* to, const std::byte* from, size_t size) {
  std::memcpy(to, from, size);
}

void FinishStreamingCopies() {}

#endif

}  // namespace ucm
