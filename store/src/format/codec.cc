#include "format/codec.h"

#include <zstd.h>

#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

namespace ucm::codec {
namespace {

template <typename Context>
using Owned = std::unique_ptr<Context, size_t (*)(Context*)>;

template <typename Context>
Owned<Context> Own(Context* context, size_t (*destroy)(Context*)) {
  if (!context) throw std::bad_alloc();
  return {context, destroy};
}

// Exponents rarely repeat in sequences, so these parameters leave nearly all the work to the
// entropy coder. Short matches would cost more bytes than they save, and would slow decoding.
Owned<ZSTD_CCtx> NewEncoder() {
  auto encoder = Own(ZSTD_createCCtx(), ZSTD_freeCCtx);
  ZSTD_CCtx_setParameter(encoder.get(), ZSTD_c_compressionLevel, 1);
  ZSTD_CCtx_setParameter(encoder.get(), ZSTD_c_hashLog, 6);
  ZSTD_CCtx_setParameter(encoder.get(), ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(encoder.get(), ZSTD_c_targetLength, 0);
  return encoder;
}

uint8_t* Scratch(size_t size) {
  thread_local std::vector<uint8_t> scratch;
  if (scratch.size() < size) scratch.resize(size);
  return scratch.data();
}

// Split() separates the elements' top bytes from their low bytes, and Join() reverses that. The
// width is a template argument so that the compiler vectorises the loops.
template <size_t kWidth>
void Split(const uint8_t* __restrict whole, size_t count, uint8_t* __restrict low,
           uint8_t* __restrict top) {
  for (size_t i = 0; i < count; ++i) {
    for (size_t b = 0; b + 1 < kWidth; ++b) low[i * (kWidth - 1) + b] = whole[i * kWidth + b];
    top[i] = whole[i * kWidth + kWidth - 1];
  }
}

template <size_t kWidth>
void Join(const uint8_t* __restrict low, const uint8_t* __restrict top, size_t count,
          uint8_t* __restrict whole) {
  for (size_t i = 0; i < count; ++i) {
    for (size_t b = 0; b + 1 < kWidth; ++b) whole[i * kWidth + b] = low[i * (kWidth - 1) + b];
    whole[i * kWidth + kWidth - 1] = top[i];
  }
}

}  // namespace

size_t Encode(std::span<const std::byte> from, size_t element_size, std::byte* to) {
  if (from.size() % element_size != 0) return 0;
  thread_local const auto encoder = NewEncoder();
  const size_t count = from.size() / element_size, low_size = from.size() - count;
  uint8_t* low = Scratch(from.size() + count);
  uint8_t* top = low + from.size();
  const auto split = element_size == 1 ? Split<1> : element_size == 2 ? Split<2> : Split<4>;
  split(reinterpret_cast<const uint8_t*>(from.data()), count, low, top);

  const size_t coded = ZSTD_compress2(encoder.get(), low + low_size, count - 1, top, count);
  if (ZSTD_isError(coded)) return 0;  // The output would be no smaller.
  std::memcpy(to, low, low_size + coded);
  return low_size + coded;
}

bool Decode(std::span<const std::byte> from, size_t element_size, std::span<std::byte> to) {
  const size_t count = to.size() / element_size, low_size = to.size() - count;
  if (to.size() % element_size != 0 || from.size() < low_size) return false;
  thread_local const auto decoder = Own(ZSTD_createDCtx(), ZSTD_freeDCtx);
  uint8_t* low = Scratch(to.size());
  uint8_t* top = low + low_size;
  const auto coded = from.subspan(low_size);
  if (ZSTD_decompressDCtx(decoder.get(), top, count, coded.data(), coded.size()) != count)
    return false;
  std::memcpy(low, from.data(), low_size);
  const auto join = element_size == 1 ? Join<1> : element_size == 2 ? Join<2> : Join<4>;
  join(low, top, count, reinterpret_cast<uint8_t*>(to.data()));
  return true;
}

}  // namespace ucm::codec
