// The CPU affinity and NUMA policy for the threads and buffers of every store in this process.
// Thread-safe.
#pragma once

#include <optional>
#include <vector>

namespace ucm {

// Confines all store threads, running and future, to these CPUs. If `cpus` is empty, a future
// thread inherits the CPUs of the thread that starts it. Throws std::system_error.
void PlaceThreads(const std::vector<unsigned>& cpus);

// Makes future buffers prefer this NUMA node for as long as it has free pages. Without a node, they
// follow the process's policy. If the kernel refuses the node, this throws std::system_error and
// changes nothing.
void PlaceBuffers(std::optional<unsigned> node);

}  // namespace ucm
