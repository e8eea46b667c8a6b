// Timers for the benchmarks, which no server calls. Each runs one of the store's CPU kernels on the
// calling thread, with no I/O or thread pool in the way.
#include <algorithm>
#include <stdexcept>

#include "bindings.h"
#include "conversions.h"
#include "format/chunk_encoder.h"
#include "format/codec.h"
#include "format/crc32c.h"

namespace ucm {
namespace {

double PerRound(Clock::duration total, size_t rounds) {
  return std::chrono::duration<double>(total).count() / static_cast<double>(rounds);
}

// Returns the seconds that one checksum of `data` takes.
double TimeChecksum(std::span<const std::byte> data, size_t rounds) {
  const auto started = Clock::now();
  for (size_t round = 0; round < rounds; ++round) Crc32c(data);
  return PerRound(Clock::now() - started, rounds);
}

// Treats `data` as one block. Returns the size of the block's file, the seconds to encode the
// block, and the seconds to verify and decode it.
std::tuple<size_t, double, double> TimeCodec(std::span<const std::byte> data, size_t part_size,
                                             size_t element_size, size_t rounds) {
  if (data.empty() || part_size == 0 || data.size() % part_size != 0 ||
      !codec::Supports(element_size)) {
    throw std::invalid_argument("expected whole parts, of elements of 1, 2 or 4 bytes");
  }
  const ChunkFile file({}, {}, std::vector(data.size() / part_size, part_size));
  std::vector<std::byte> image(file.size());
  const auto payload = std::span(image).subspan(file.header().size, data.size());
  std::ranges::copy(data, payload.begin());
  size_t size = 0;
  Clock::duration encoding{}, decoding{};
  for (size_t round = 0; round < rounds; ++round) {
    const auto started = Clock::now();
    size = ChunkEncoder(file, {}, element_size).Encode(file.all_parts(), image).bytes.size();
    const auto encoded = Clock::now();
    ChunkHeader header{};
    Status status = header.Parse(image);
    if (status.ok()) status = ChunkFile(header).DecodeAll(image, size);
    decoding += Clock::now() - encoded;
    encoding += encoded - started;
    if (!status.ok() || !std::ranges::equal(data, payload)) {
      throw std::runtime_error("the block did not survive its codec");
    }
  }
  return {size, PerRound(encoding, rounds), PerRound(decoding, rounds)};
}

}  // namespace

void BindBenchmarkTimers(nanobind::module_& m) {
  m.def("time_checksum", [](const nanobind::bytes& data, size_t rounds) {
    return TimeChecksum(AsSpan(data), rounds);
  });
  m.def("time_codec",
        [](const nanobind::bytes& data, size_t part_size, size_t element_size, size_t rounds) {
          return TimeCodec(AsSpan(data), part_size, element_size, rounds);
        });
}

}  // namespace ucm
