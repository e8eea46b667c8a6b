#include "format/codec.h"

#include <dlfcn.h>

#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace ucm::codec {
namespace {

// From the stable part of zstd.h, as of 1.4.
struct Zstd {
  Zstd() {
    void* library = dlopen("libzstd.so.1", RTLD_NOW);
    const auto resolve = [&]<typename Call>(Call& call, const char* name) {
      call = library ? reinterpret_cast<Call>(dlsym(library, name)) : nullptr;
      if (!call) throw std::runtime_error("compression needs libzstd.so.1, version 1.4 or later");
    };
    resolve(new_encoder, "ZSTD_createCCtx");
    resolve(free_encoder, "ZSTD_freeCCtx");
    resolve(set, "ZSTD_CCtx_setParameter");
    resolve(encode, "ZSTD_compress2");
    resolve(new_decoder, "ZSTD_createDCtx");
    resolve(free_decoder, "ZSTD_freeDCtx");
    resolve(decode, "ZSTD_decompressDCtx");
    resolve(is_error, "ZSTD_isError");
  }

  void* (*new_encoder)();
  size_t (*free_encoder)(void*);
  size_t (*set)(void*, int, int);
  size_t (*encode)(void*, void*, size_t, const void*, size_t);
  void* (*new_decoder)();
  size_t (*free_decoder)(void*);
  size_t (*decode)(void*, void*, size_t, const void*, size_t);
  unsigned (*is_error)(size_t);
};

const Zstd& Library() {
  static const Zstd zstd;
  return zstd;
}

using Context = std::unique_ptr<void, size_t (*)(void*)>;

Context NewContext(void* (*make)(), size_t (*free)(void*)) {
  Context context(make(), free);
  if (!context) throw std::bad_alloc();
  return context;
}

// Exponents hardly repeat in runs. Short matches cost more than they save, and slow decoding.
Context NewEncoder() {
  constexpr int kLevel = 100, kHashLog = 102, kMinMatch = 105, kTargetLength = 106;
  Context encoder = NewContext(Library().new_encoder, Library().free_encoder);
  for (auto [parameter, value] :
       {std::pair(kLevel, 1), {kHashLog, 6}, {kMinMatch, 7}, {kTargetLength, 0}}) {
    Library().set(encoder.get(), parameter, value);
  }
  return encoder;
}

uint8_t* Scratch(size_t size) {
  thread_local std::vector<uint8_t> scratch;
  if (scratch.size() < size) scratch.resize(size);
  return scratch.data();
}

// The width is a constant, so that these loops are vectorised.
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

void Require() { Library(); }

size_t Encode(std::span<const std::byte> from, size_t element_size, std::byte* to) {
  if (from.size() % element_size != 0) return 0;
  thread_local const Context encoder = NewEncoder();
  const size_t count = from.size() / element_size, low_size = from.size() - count;
  uint8_t* low = Scratch(from.size() + count);
  uint8_t* top = low + from.size();
  const auto split = element_size == 1 ? Split<1> : element_size == 2 ? Split<2> : Split<4>;
  split(reinterpret_cast<const uint8_t*>(from.data()), count, low, top);

  const size_t coded = Library().encode(encoder.get(), low + low_size, count - 1, top, count);
  if (Library().is_error(coded)) return 0;  // it did not fit
  std::memcpy(to, low, low_size + coded);
  return low_size + coded;
}

bool Decode(std::span<const std::byte> from, size_t element_size, std::span<std::byte> to) {
  const size_t count = to.size() / element_size, low_size = to.size() - count;
  if (to.size() % element_size != 0 || from.size() < low_size) return false;
  thread_local const Context decoder = NewContext(Library().new_decoder, Library().free_decoder);
  uint8_t* low = Scratch(to.size());
  uint8_t* top = low + low_size;
  const auto coded = from.subspan(low_size);
  if (Library().decode(decoder.get(), top, count, coded.data(), coded.size()) != count)
    return false;
  std::memcpy(low, from.data(), low_size);
  const auto join = element_size == 1 ? Join<1> : element_size == 2 ? Join<2> : Join<4>;
  join(low, top, count, reinterpret_cast<uint8_t*>(to.data()));
  return true;
}

}  // namespace ucm::codec
