// Stores blocks as values in a Mooncake cluster. A value has the bytes of a block file, and is
// verified in the same way.
#pragma once

#include <span>
#include <vector>

#include "format/block_file.h"
#include "stages/health_monitor.h"
#include "ucm/counters.h"
#include "ucm/remote.h"

namespace ucm {

// Find(), Read() and Write() each take a batch, wait for it, and return a status for each block.
// Thread-safe.
class Cluster {
 public:
  struct Image {
    Address address;
    const Memory& shape;
    std::span<std::byte> bytes;  // Must be registered with the remote.
  };

  Cluster(Remote& remote, HealthMonitor& health, Counters& counters)
      : remote_(remote), health_(health), counters_(counters) {}

  Status Probe();
  // Finding a block also counts as a use of it in Mooncake.
  std::vector<Status> Find(const std::vector<Address>& addresses);
  // Reads the values into the images, and decodes them. A damaged value is removed from the
  // cluster.
  std::vector<Status> Read(const std::vector<Image>& images);
  // Stores those of the encoded images that the cluster lacks. kOk means that other servers can
  // find the block.
  std::vector<Status> Write(const std::vector<Image>& images);

 private:
  std::vector<Remote::Result> Run(Remote::Call call, const std::vector<Remote::Item>& items,
                                  HealthMonitor::Activity activity);

  Remote& remote_;
  HealthMonitor& health_;
  Counters& counters_;
};

}  // namespace ucm
