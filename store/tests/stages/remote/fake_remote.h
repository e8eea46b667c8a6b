// A Remote inside the test process, so that the sanitizers cover the Mooncake stage. The
// repository's tests/mooncake uses a real cluster.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>

#include "ucm/remote.h"

namespace ucm::testing {

class FakeRemote final : public Remote {
 public:
  struct State {
    std::map<std::string, std::vector<std::byte>> values;
    std::map<Call, size_t> calls;
    std::optional<Call> hanging, failing;
    std::string outage;
    bool stray_bytes = false;  // A call has used a buffer that was not registered.
  };

  template <typename Use>
  auto With(Use use) {
    std::lock_guard lock(mutex_);
    changed_.notify_all();
    return use(state_);
  }

  size_t Calls(Call call) {
    return With([&](State& state) { return state.calls[call]; });
  }

  void Register(std::span<std::byte> pages) override {
    std::lock_guard lock(mutex_);
    regions_.push_back(pages);
  }

  std::vector<Result> Run(Call call, const std::vector<Item>& items) override {
    std::unique_lock lock(mutex_);
    ++state_.calls[call];
    changed_.wait(lock, [&] { return state_.hanging != call || !state_.outage.empty(); });
    std::vector<Result> results;
    for (const Item& item : items) results.push_back(Answer(call, item));
    return results;
  }

  std::string Outage() override {
    return With([](State& state) { return state.outage; });
  }
  std::vector<std::string> TakeNotices() override { return {}; }
  void Stop() override {
    With([](State& state) { state.outage = "stopped"; });
  }

 private:
  Result Answer(Call call, const Item& item) {
    if (!state_.outage.empty()) return {{Outcome::kDropped, state_.outage}};
    if (state_.failing == call) return {{Outcome::kFailed, "injected"}};
    const auto& [key, bytes] = item;
    state_.stray_bytes |= !bytes.empty() && std::ranges::none_of(regions_, [&](auto pages) {
      return &pages.front() <= &item.bytes.front() && &item.bytes.back() <= &pages.back();
    });
    if (call == Call::kPut) state_.values.try_emplace(key, bytes.begin(), bytes.end());
    const auto found = state_.values.find(key);
    if (found == state_.values.end()) return {{Outcome::kMissing}};
    const size_t size = found->second.size();
    if (call == Call::kGet && size <= bytes.size()) std::ranges::copy(found->second, bytes.begin());
    if (call == Call::kRemove) state_.values.erase(found);
    return {{}, size};
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  State state_;
  std::vector<std::span<std::byte>> regions_;
};

}  // namespace ucm::testing
