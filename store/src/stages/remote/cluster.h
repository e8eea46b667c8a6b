// One Mooncake cluster: blocks as values, verified as their files would be.
#pragma once

#include <span>
#include <vector>

#include "format/block_file.h"
#include "stages/health_monitor.h"
#include "ucm/counters.h"
#include "ucm/remote.h"

namespace ucm {

// Each method takes a batch, waits for it, and has a status for each block. Thread-safe.
class Cluster {
 public:
  struct Image {
    Address address;
    const Memory& shape;
    std::span<std::byte> bytes;  // registered with the remote
  };

  Cluster(Remote& remote, HealthMonitor& health, Counters& counters)
      : remote_(remote), health_(health), counters_(counters) {}

  Status Probe();
  // Also records a use of each.
  std::vector<Status> Find(const std::vector<Address>& addresses);
  // Fills and unseals the images. A damaged value is removed.
  std::vector<Status> Read(const std::vector<Image>& images);
  // Stores the sealed images that are not there. A good status means that others can find it.
  std::vector<Status> Write(const std::vector<Image>& images);

 private:
  std::vector<Remote::Result> Run(Remote::Call call, const std::vector<Remote::Item>& items,
                                  HealthMonitor::Activity activity);

  Remote& remote_;
  HealthMonitor& health_;
  Counters& counters_;
};

}  // namespace ucm
