#include <cstring>

#include "ucm/device.h"

namespace ucm {
namespace {

class Host final : public Device {
 public:
  Status Copy(Direction direction, std::span<const Run> runs) override {
    for (const Run& run : runs) {
      auto* engine = reinterpret_cast<std::byte*>(run.engine);
      if (direction == Direction::kToEngine) {
        std::memcpy(engine, run.buffer, run.size);
      } else {
        std::memcpy(run.buffer, engine, run.size);
      }
    }
    return {};
  }

  std::shared_ptr<void> Pin(std::span<std::byte>) override { return nullptr; }
  std::shared_ptr<Fence> Mark(uintptr_t) override { return nullptr; }
  std::string Describe() const override { return "host memory"; }
};

}  // namespace

std::shared_ptr<Device> HostDevice() {
  static const auto host = std::make_shared<Host>();
  return host;
}

}  // namespace ucm
