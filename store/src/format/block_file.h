// The bytes of a stored block. docs/format.md is the specification.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "ucm/address.h"
#include "ucm/memory.h"
#include "ucm/task.h"

namespace ucm {

// What direct I/O asks of buffers, offsets and lengths.
inline constexpr size_t kAlignment = 4096;

constexpr size_t AlignDown(size_t size) { return size / kAlignment * kAlignment; }
constexpr size_t AlignUp(size_t size) { return AlignDown(size + kAlignment - 1); }

// The file of a block whose parts have the given sizes. An image is that file in a buffer.
class BlockFile {
 public:
  explicit BlockFile(const std::vector<size_t>& part_sizes);

  size_t parts() const { return offsets_.size() - 1; }
  // Uncompressed: offset(0) is the size of the header, and offset(parts()) the end of the last
  // part.
  size_t offset(size_t part) const { return offsets_[part]; }
  size_t size() const { return AlignUp(offsets_.back()); }

  // Turns an image that has the parts at their offsets into the file, and returns its size.
  // Compresses the parts, as elements of that size, unless it is zero.
  size_t Encode(const Address& address, std::span<std::byte> image, size_t element_size = 0) const;

  // The pages that hold a range of parts, by a header that is in the image but not yet verified.
  std::pair<size_t, size_t> Locate(std::span<const std::byte> image, PartRange range) const;

  // Verifies the header and a range of parts among the `length` bytes that reading reached, and
  // leaves those parts uncompressed at their offsets. kDamaged means that the file is no use to
  // anyone, and kFailed that it is sound but not what we can load.
  Status Decode(const Address& address, std::span<std::byte> image, size_t length,
                PartRange range) const;

  // Verifies a whole file as Unseal() does, with the sizes of parts that its own header gives.
  static Status Check(const Address& address, std::span<const std::byte> bytes);

 private:
  std::vector<size_t> offsets_;
};

}  // namespace ucm
