// A copy within host memory, for bytes that nobody will read soon.
#pragma once

#include <cstddef>

namespace ucm {

// Like memcpy, but it writes past the CPU's caches where the CPU can. An ordinary store first reads
// the line that it overwrites, which is a third of a copy's traffic. glibc avoids that only in a
// single copy of many megabytes, whereas KV is copied in runs of kilobytes.
//
// Other threads may not see the bytes until this thread has called FinishStreamingCopies().
void StreamingCopy(std::byte* to, const std::byte* from, size_t size);
void FinishStreamingCopies();

}  // namespace ucm
