// Stores chunks as values in a Mooncake cluster. A value has the bytes of a chunk file, and is
// verified in the same way.
#pragma once

#include <span>
#include <vector>

#include "format/chunk_file.h"
#include "stages/health_monitor.h"
#include "ucm/counters.h"
#include "ucm/remote.h"

namespace ucm {

// Find(), Read() and Write() each take a batch, wait for it, and return a status for each chunk.
// Thread-safe.
class Cluster {
 public:
  struct Image {
    ChunkFile file;              // The uncompressed file of the blocks to read or write.
    std::span<std::byte> bytes;  // Must be registered with the remote.
  };

  struct Value {
    Status status;
    // If this is not zero, the value has more blocks than were asked for, and needs a larger image.
    size_t room = 0;
    // After kOk, the decoded parts and the blocks that they hold.
    std::byte* data = nullptr;
    Extent extent{};
  };

  Cluster(Remote& remote, HealthMonitor& health, Counters& counters)
      : remote_(remote), health_(health), counters_(counters) {}

  Status Probe();
  // Finding a chunk also counts as a use of it in Mooncake.
  std::vector<Status> Find(const std::vector<Address>& addresses);
  // Reads the values into the images, and decodes them. A damaged value is removed from the
  // cluster. No value asks for more room than `most_room`.
  std::vector<Value> Read(const std::vector<Image>& images, size_t most_room);
  // Stores those of the encoded images that the cluster lacks, or has with fewer blocks. kOk means
  // that other servers can find the chunk.
  std::vector<Status> Write(const std::vector<Image>& images);

 private:
  // Returns the indices of the images whose values it has removed.
  std::vector<size_t> RemoveShorter(const std::vector<Image>& images,
                                    const std::vector<Status>& found);
  void Remove(const std::vector<Remote::Item>& items);
  std::vector<Remote::Result> Run(Remote::Call call, const std::vector<Remote::Item>& items,
                                  HealthMonitor::Activity activity);

  Remote& remote_;
  HealthMonitor& health_;
  Counters& counters_;
};

}  // namespace ucm
