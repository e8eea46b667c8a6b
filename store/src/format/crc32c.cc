#include "format/crc32c.h"

#include <array>
#include <bit>
#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#define UCM_CRC_TARGET __attribute__((target("sse4.2")))
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <asm/hwcap.h>
#include <sys/auxv.h>
#define UCM_CRC_TARGET __attribute__((target("+crc")))
#endif

namespace ucm {
namespace {

static_assert(std::endian::native == std::endian::little);

// Polynomials are bit-reflected: bit 31 holds the coefficient of x^0.
constexpr uint32_t kPolynomial = 0x82F63B78;
constexpr uint32_t kOne = 0x80000000;

constexpr uint32_t TimesX(uint32_t a) { return (a >> 1) ^ (a & 1 ? kPolynomial : 0); }

constexpr uint32_t Multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (uint32_t term = kOne; term != 0; term >>= 1, b = TimesX(b)) {
    if (a & term) product ^= b;
  }
  return product;
}

// Advances a CRC state over a fixed number of zero bytes, with one table for each byte of the
// state.
class Shift {
 public:
  explicit constexpr Shift(size_t bytes) {
    uint32_t factor = kOne;
    for (size_t bit = 0; bit < 8 * bytes; ++bit) factor = TimesX(factor);
    for (uint32_t byte = 0; byte < 4; ++byte) {
      for (uint32_t value = 0; value < 256; ++value) {
        tables_[byte][value] = Multiply(value << (8 * byte), factor);
      }
    }
  }

  uint32_t operator()(uint64_t state) const {
    return tables_[0][state & 0xFF] ^ tables_[1][(state >> 8) & 0xFF] ^
           tables_[2][(state >> 16) & 0xFF] ^ tables_[3][(state >> 24) & 0xFF];
  }

 private:
  std::array<std::array<uint32_t, 256>, 4> tables_{};
};

uint64_t Word(const std::byte* at) {
  uint64_t word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

uint32_t Portable(std::span<const std::byte> data) {
  static const Shift past1(1), past4(4), past8(8);
  uint32_t state = ~0u;
  for (; data.size() >= 8; data = data.subspan(8)) {
    const uint64_t word = Word(data.data());
    state = past8(word ^ state) ^ past4(word >> 32);
  }
  for (std::byte byte : data) state = past1(state ^ static_cast<uint8_t>(byte));
  return ~state;
}

#if defined(__x86_64__)
bool HasInstruction() { return __builtin_cpu_supports("sse4.2"); }
UCM_CRC_TARGET uint64_t AddWord(uint64_t crc, uint64_t word) { return _mm_crc32_u64(crc, word); }
UCM_CRC_TARGET uint32_t AddByte(uint32_t crc, uint8_t byte) { return _mm_crc32_u8(crc, byte); }
#elif defined(__aarch64__)
bool HasInstruction() { return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }
UCM_CRC_TARGET uint64_t AddWord(uint64_t crc, uint64_t word) {
  return __crc32cd(static_cast<uint32_t>(crc), word);
}
UCM_CRC_TARGET uint32_t AddByte(uint32_t crc, uint8_t byte) { return __crc32cb(crc, byte); }
#endif

#ifdef UCM_CRC_TARGET
// The CRC instruction has a latency of three cycles, but a new one can start every cycle. So four
// streams of the input are checksummed side by side, and their states are then combined.
UCM_CRC_TARGET uint32_t Instruction(std::span<const std::byte> data) {
  constexpr size_t kStreamBytes = 512;
  static const Shift past_stream(kStreamBytes);
  uint64_t state = ~0u;
  for (; data.size() >= 4 * kStreamBytes; data = data.subspan(4 * kStreamBytes)) {
    uint64_t a = state, b = 0, c = 0, d = 0;
    for (const std::byte* at = data.data(); at < data.data() + kStreamBytes; at += 8) {
      // Four short streams confuse the hardware prefetcher, so the bytes ahead are prefetched in
      // order.
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data.data()) +
                                                       8 * kStreamBytes + 4 * (at - data.data())));
      a = AddWord(a, Word(at));
      b = AddWord(b, Word(at + kStreamBytes));
      c = AddWord(c, Word(at + 2 * kStreamBytes));
      d = AddWord(d, Word(at + 3 * kStreamBytes));
    }
    state = past_stream(past_stream(past_stream(a) ^ b) ^ c) ^ d;
  }
  for (; data.size() >= 8; data = data.subspan(8)) state = AddWord(state, Word(data.data()));
  auto tail = static_cast<uint32_t>(state);
  for (std::byte byte : data) tail = AddByte(tail, static_cast<uint8_t>(byte));
  return ~tail;
}
#endif

}  // namespace

const std::vector<Crc32cKernel>& Crc32cKernels() {
  // The list is never destroyed, because a thread that was stuck on a mount may wake while the
  // process exits.
  static const auto* const kernels = [] {
    auto* found = new std::vector<Crc32cKernel>;
#ifdef UCM_CRC_TARGET
    if (HasInstruction()) found->push_back({"crc instruction", Instruction});
#endif
    found->push_back({"portable", Portable});
    return found;
  }();
  return *kernels;
}

}  // namespace ucm
