// Where the threads and buffers of every store in this process go. Thread-safe.
#pragma once

#include <optional>
#include <vector>

namespace ucm {

// Confines store threads, running and later ones, to these CPUs. With none, later threads inherit
// the CPUs of the thread that starts them. Throws std::system_error.
void PlaceThreads(const std::vector<unsigned>& cpus);

// Has later buffers take their pages from this NUMA node while it has any, or else follow the
// process's policy. Throws std::system_error, and changes nothing, if the kernel refuses the node.
void PlaceBuffers(std::optional<unsigned> node);

}  // namespace ucm
