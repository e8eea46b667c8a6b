// The device for a KV cache in host memory.
#include <cstring>

#include "devices/streaming_copy.h"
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
        StreamingCopy(engine, run.buffer, run.size);
      } else {
        // The checksum reads these bytes next, so they should stay in the CPU's cache.
        std::memcpy(run.buffer, engine, run.size);
      }
    }
    FinishStreamingCopies();
    copy->End({});
  }

  bool CopiesInline() const override { return true; }
  std::string Describe() const override { return "host memory"; }
};

}  // namespace

std::shared_ptr<Device> HostDevice() {
  static const auto host = std::make_shared<Host>();
  return host;
}

}  // namespace ucm
