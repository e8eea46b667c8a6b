#include "ucm/agents.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <condition_variable>
#include <sstream>

#include "core/affinity.h"
#include "core/thread_pool.h"
#include "stages/remote/child_process.h"

namespace ucm {
namespace {

constexpr std::chrono::milliseconds kRestartAfter{500};
// The agent's command for each Remote::Call.
constexpr std::array kVerbs = {"find", "find", "get", "put", "remove", "size"};

// Keeps one agent running, and restarts it when it exits. On its control socket, the agent sends an
// empty line once it has connected, and may send the reason before it exits. Thread-safe.
class Supervisor {
 public:
  explicit Supervisor(std::string unresponsive_message)
      : unresponsive_message_(std::move(unresponsive_message)), outage_(unresponsive_message_) {}

  void Run(const std::function<std::shared_ptr<ChildProcess>()>& start) {
    std::unique_lock lock(mutex_);
    while (!stopped_) {
      lock.unlock();
      try {
        Monitor(start());
      } catch (const std::exception& error) {
        SetOutage(std::string("cannot start Mooncake's client: ") + error.what());
      }
      lock.lock();
      changed_.wait_for(lock, kRestartAfter, [this] { return stopped_; });
    }
  }

  // A connected agent is asked to exit, so that it can deregister from Mooncake's master. Any other
  // agent is killed.
  void Stop() {
    std::lock_guard lock(mutex_);
    if (std::exchange(stopped_, true)) return;
    if (child_) outage_.empty() ? child_->ShutDownSockets() : child_->SendKill();
    outage_ = "the store is closed";
    changed_.notify_all();
  }

  // Returns the agent's process, or null during an outage.
  std::shared_ptr<ChildProcess> Connected() {
    std::lock_guard lock(mutex_);
    return outage_.empty() ? child_ : nullptr;
  }

  std::string Outage(Clock::time_point wait_until = {}) {
    std::unique_lock lock(mutex_);
    if (Clock::now() < wait_until) {
      changed_.wait_until(lock, wait_until, [this] { return outage_.empty(); });
    }
    return outage_;
  }

  // Returns whether a connected agent has exited since the last call.
  bool TakeLoss() { return lost_.exchange(false); }

  const std::string& unresponsive_message() const { return unresponsive_message_; }

 private:
  void Monitor(const std::shared_ptr<ChildProcess>& child) {
    {
      std::lock_guard lock(mutex_);
      if (stopped_) return;
      child_ = child;
    }
    std::optional<std::string> line;
    while ((line = child->ReadControlLine()) && line->empty()) SetOutage("");
    SetOutage(line.value_or(unresponsive_message_));
    child->Kill();
  }

  void SetOutage(std::string outage) {
    std::lock_guard lock(mutex_);
    if (stopped_) return;
    if (outage_.empty()) lost_ = true;
    outage_ = std::move(outage);
    changed_.notify_all();
  }

  const std::string unresponsive_message_;
  std::mutex mutex_;
  std::condition_variable changed_;

  // Guarded by mutex_:
  std::shared_ptr<ChildProcess> child_;
  std::string outage_;
  bool stopped_ = false;

  std::atomic<bool> lost_ = false;
};

// Parses one field of the agent's response: a size in bytes, "-" for a missing value, or else an
// error message.
Remote::Result ToResult(const std::string& field) {
  size_t size = 0;
  const char* end = field.data() + field.size();
  if (!field.empty() && std::from_chars(field.data(), end, size).ptr == end) return {{}, size};
  return {field == "-" ? Status{Outcome::kMissing} : Status{Outcome::kFailed, field}};
}

class LocalAgents final : public Agents {
 public:
  explicit LocalAgents(const AgentOptions& options)
      : options_(options),
        caller_(Supervise(options.caller, kCallers, options.name + " is not answering")),
        lender_(
            options.lender.empty()
                ? nullptr
                : Supervise(options.lender, 0, options.name + " has not taken our memory yet")) {}
  ~LocalAgents() override { Stop(); }

  std::string AwaitStart(Clock::duration timeout) override {
    const auto until = Clock::now() + timeout;
    const std::string outage = caller_->Outage(until);
    return outage.empty() && lender_ ? lender_->Outage(until) : outage;
  }

  // Maps a new region of the shared memory file, which the agents inherit, over the pages.
  void Register(std::span<std::byte> pages) override {
    std::lock_guard lock(mutex_);
    const size_t start =
        regions_.empty() ? 0 : regions_.back().start + regions_.back().pages.size();
    if (ftruncate(file_->get(), start + pages.size()) != 0 ||
        mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
             file_->get(), start) == MAP_FAILED) {
      throw std::system_error(errno, std::generic_category(), "cannot share buffers");
    }
    madvise(pages.data(), pages.size(), MADV_DONTFORK);
    ApplyNumaPolicy(pages);
    regions_.push_back({start, pages});
  }

  std::vector<Result> Run(Call call, const std::vector<Item>& items) override {
    const auto all = [&](Outcome outcome, const std::string& why) {
      return std::vector<Result>(items.size(), {{outcome, why}});
    };
    const auto child = caller_->Connected();
    if (!child || items.empty()) return all(Outcome::kDropped, Outage());

    std::string request = kVerbs[static_cast<size_t>(call)];
    for (const Item& item : items) request += ' ' + item.key + Locate(item.bytes);
    const auto timeout = call == Call::kProbe ? options_.probe_timeout : options_.call_timeout;
    std::istringstream response(child->Request(request, Clock::now() + timeout).value_or(""));
    std::vector<Result> results;
    for (std::string field; std::getline(response, field, '\t');)
      results.push_back(ToResult(field));
    if (results.size() == items.size()) return results;
    // Otherwise the agent could still write to buffers that the store reuses.
    child->Kill();
    return all(Outcome::kFailed, caller_->unresponsive_message());
  }

  std::string Outage() override { return caller_->Outage(); }

  std::vector<std::string> TakeNotices() override {
    if (!lender_ || !lender_->TakeLoss()) return {};
    return {"the process that lends memory to Mooncake died with its blocks, and is restarted"};
  }

  void Stop() override {
    caller_->Stop();
    if (lender_) lender_->Stop();
    threads_.Stop();
  }

 private:
  struct Region {
    size_t start;  // The region's offset in the shared file.
    std::span<std::byte> pages;
  };

  std::shared_ptr<Supervisor> Supervise(const std::vector<std::string>& command, size_t channels,
                                        std::string unresponsive_message) {
    const auto supervisor = std::make_shared<Supervisor>(std::move(unresponsive_message));
    const auto start = [command, channels, environment = options_.environment, file = file_] {
      return std::make_shared<ChildProcess>(command, environment, file->get(), channels);
    };
    if (!threads_.Submit([supervisor, start] { supervisor->Run(start); })) {
      throw std::runtime_error("cannot start a thread");
    }
    return supervisor;
  }

  // Tells the agent where a buffer is, as ",REGION_START,REGION_SIZE,OFFSET_IN_REGION,SIZE".
  // Returns "" for an item without a buffer.
  std::string Locate(std::span<const std::byte> bytes) {
    std::lock_guard lock(mutex_);
    std::string location;
    for (const auto& [start, pages] : regions_) {
      const size_t offset =
          reinterpret_cast<uintptr_t>(bytes.data()) - reinterpret_cast<uintptr_t>(pages.data());
      if (offset >= pages.size()) continue;
      for (size_t n : {start, pages.size(), offset, bytes.size()})
        location += ',' + std::to_string(n);
    }
    return location;
  }

  const AgentOptions options_;
  // A memfd has no name, so a crash leaves nothing behind, and the size of /dev/shm does not limit
  // it.
  const std::shared_ptr<OwnedFd> file_ =
      std::make_shared<OwnedFd>(memfd_create("ucm-mooncake", MFD_CLOEXEC), "memfd_create");
  std::mutex mutex_;

  // Guarded by mutex_:
  std::vector<Region> regions_;

  ThreadPool threads_{"ucm-agent", 2, 2};
  const std::shared_ptr<Supervisor> caller_, lender_;
};

}  // namespace

std::shared_ptr<Agents> StartAgents(const AgentOptions& options) {
  return std::make_shared<LocalAgents>(options);
}

}  // namespace ucm
