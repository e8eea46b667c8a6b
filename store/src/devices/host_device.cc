// The device for a KV cache in host memory.
#include <cstring>

#include "ucm/device.h"

namespace ucm {
namespace {

class Host final : public Device {
 public:
  void Submit(Direction direction, std::unique_ptr<Copy> copy) override {
    std::vector<Run> runs;
    if (!copy->Begin(runs)) return;
    for (const Run& run : runs) {
      auto* engine = reinterpret_cast<std::byte*>(run.engine);
      if (direction == Direction::kToEngine) {
        std::memcpy(engine, run.buffer, run.size);
      } else {
        std::memcpy(run.buffer, engine, run.size);
      }
    }
    copy->End({});
  }

  std::string Describe() const override { return "host memory"; }
};

}  // namespace

std::shared_ptr<Device> HostDevice() {
  static const auto host = std::make_shared<Host>();
  return host;
}

}  // namespace ucm
