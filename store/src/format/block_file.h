// Encodes and verifies the bytes of a stored block. docs/format.md is the specification.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "ucm/address.h"
#include "ucm/memory.h"
#include "ucm/task.h"

namespace ucm {

// The alignment that direct I/O requires of buffers, offsets and lengths.
inline constexpr size_t kAlignment = 4096;

constexpr size_t AlignDown(size_t size) { return size / kAlignment * kAlignment; }
constexpr size_t AlignUp(size_t size) { return AlignDown(size + kAlignment - 1); }

// The file layout for blocks whose parts have the given sizes. An "image" is a buffer that holds
// such a file. The object is immutable, and so thread-safe.
class BlockFile {
 public:
  explicit BlockFile(const std::vector<size_t>& part_sizes);

  size_t parts() const { return offsets_.size() - 1; }
  // Returns where a part starts in the uncompressed file. offset(0) is the size of the header, and
  // offset(parts()) is the end of the last part.
  size_t offset(size_t part) const { return offsets_[part]; }
  size_t size() const { return AlignUp(offsets_.back()); }

  // Turns an image whose parts lie at their offsets into the file, in place, and returns the file's
  // size. Unless `element_size` is zero, the parts are compressed as elements of that many bytes.
  size_t Encode(const Address& address, std::span<std::byte> image, size_t element_size = 0) const;

  // Returns the aligned range of the file's bytes that holds these parts. The image's header has
  // not been verified yet, so the range is clamped to what fits in the image.
  std::pair<size_t, size_t> Locate(std::span<const std::byte> image, PartRange range) const;

  // Verifies the header and the parts in `range`, and leaves those parts uncompressed at their
  // offsets. `length` is the file offset that reading reached. kDamaged means that no reader can
  // use the file. kFailed means that the file is intact, but has another layout or a newer format.
  Status Decode(const Address& address, std::span<std::byte> image, size_t length,
                PartRange range) const;

  // Verifies a whole file as Decode() does, but takes the part sizes from the file's own header.
  static Status Check(const Address& address, std::span<const std::byte> bytes);

 private:
  std::vector<size_t> offsets_;
};

}  // namespace ucm
