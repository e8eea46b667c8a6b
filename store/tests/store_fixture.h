// The fixture of most tests: a store over a scratch directory with fault injection, and KV memory
// to move blocks through.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <numeric>
#include <random>

#include "assertions.h"
#include "devices/cuda/stand_in/control.h"
#include "stages/remote/fake_remote.h"
#include "ucm/cache_stage.h"
#include "ucm/faulty_file_system.h"
#include "ucm/mooncake_stage.h"
#include "ucm/posix_stage.h"
#include "ucm/store.h"

namespace ucm::testing {

using namespace std::literals;
using Outcomes = std::vector<Outcome>;
using enum Outcome;

inline Hash HashOf(size_t block) {
  std::mt19937_64 random(block);
  Hash hash;
  for (uint8_t& byte : hash) byte = static_cast<uint8_t>(random());
  return hash;
}

inline std::vector<size_t> Range(size_t count) {
  std::vector<size_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// Test KV memory. Each fragment has its own array, with a gap after every slot that no copy may
// touch.
class Slots {
 public:
  static constexpr size_t kCount = 64;
  static constexpr size_t kChunkBlocks = 16;
  static constexpr size_t kGap = 3;
  using Sizes = std::vector<std::vector<size_t>>;

  // The device of the slots that are created from now on. For any device but the host, the stand-in
  // driver adopts their arrays as GPU memory.
  static inline std::shared_ptr<Device> device = HostDevice();

  explicit Slots(const Sizes& sizes = {{5000, 1, 77}, {4096}, {300, 9000}}) {
    std::vector<std::vector<Fragment>> parts(sizes.size());
    for (size_t part = 0; part < sizes.size(); ++part) {
      for (size_t size : sizes[part]) {
        arrays_.push_back({part, size, std::vector<uint8_t>(kCount * (size + kGap))});
        const auto address = reinterpret_cast<uintptr_t>(arrays_.back().bytes.data());
        if (device != HostDevice())
          StandInAdopt(arrays_.back().bytes.data(), kCount * (size + kGap));
        parts[part].push_back({address, size, size + kGap});
      }
    }
    memory = std::make_shared<Memory>(device, parts, kCount);
    chunked = std::make_shared<Memory>(device, parts, kCount, 2, Chunking{kChunkBlocks, 16, "{}"});
  }
  ~Slots() {
    memory->Revoke();
    chunked->Revoke();
    for (Array& array : arrays_) StandInAdopt(array.bytes.data(), 0);
  }

  void Fill(size_t slot, size_t block) {
    std::minstd_rand random(static_cast<unsigned>(block + 1));
    for (Array& array : arrays_) {
      std::generate_n(array.bytes.begin() + slot * (array.size + kGap), array.size,
                      [&] { return NextByte(random); });
    }
  }

  // Returns whether the slot holds the block's bytes in the given parts, and zeros everywhere else.
  bool Holds(size_t slot, size_t block, PartRange parts = {0, SIZE_MAX}) const {
    std::minstd_rand random(static_cast<unsigned>(block + 1));
    for (const Array& array : arrays_) {
      const bool loaded = array.part >= parts.first && array.part < parts.end;
      for (size_t i = 0; i < array.size + kGap; ++i) {
        const auto byte = i < array.size ? NextByte(random) : uint8_t{0};
        if (array.bytes[slot * (array.size + kGap) + i] != (loaded ? byte : 0)) return false;
      }
    }
    return true;
  }

  bool Untouched(size_t slot) const { return Holds(slot, 0, {0, 0}); }

  // Two descriptions of the same slots. The second is for chunks of up to kChunkBlocks.
  std::shared_ptr<Memory> memory, chunked;

 private:
  // The bytes take only three values, so that blocks can be compressed.
  static uint8_t NextByte(std::minstd_rand& random) {
    return static_cast<uint8_t>(1 + random() % 3);
  }

  struct Array {
    size_t part;
    size_t size;
    std::vector<uint8_t> bytes;
  };
  std::vector<Array> arrays_;
};

// Returns the first rule of the CUDA driver that the store has broken, or "".
inline std::string DriverViolation() { return StandInViolation(); }

inline Outcomes Await(const std::shared_ptr<Task>& task) {
  REQUIRE(task->Wait());
  return task->Outcomes();
}

class StoreFixture {
 public:
  explicit StoreFixture(const std::function<void(PosixOptions&)>& adjust = {}) {
    root = std::filesystem::temp_directory_path() / "ucm-test-XXXXXX";
    REQUIRE(mkdtemp(root.data()) != nullptr);
    options = {{root}, true, 4, 4, 1024, 1 << 20, {0ms, 50ms, 2, 8, 16, 10s, 0ms, 1s, 2, 60s},
               0,      false};
    if (adjust) adjust(options);
    for (const auto& each : options.roots) std::filesystem::create_directories(each);
    Reopen();
  }

  ~StoreFixture() {
    faults->Heal();
    store.reset();
    std::error_code racing_with_late_writers;
    std::filesystem::remove_all(root, racing_with_late_writers);
  }

  // Replaces the store, as a restart would. The pipeline has a Cache stage if `cache_bytes` is set,
  // a Mooncake stage with an empty cluster if `mooncake` is, and a Posix stage if there is a root.
  void Reopen() {
    auto stage = options.roots.empty() ? nullptr : NewPosixStage(options, faults);
    if (mooncake) {
      remote = std::make_shared<FakeRemote>();
      stage = NewMooncakeStage({4, options.max_queued_blocks, options.buffer_bytes, options.health},
                               remote, std::move(stage));
    }
    if (cache_bytes)
      stage = NewCacheStage({cache_bytes, 2, 4, options.max_queued_blocks}, std::move(stage));
    store = std::make_unique<Store>(std::move(stage));
  }

  // Returns a transfer in which block i uses slot i of `slots`.
  Transfer TransferOf(const Slots& slots, const std::vector<size_t>& blocks) const {
    Transfer transfer{{partition, {}}, slots.memory, blocks, slots.memory->all_parts()};
    transfer.use.time_ns = WallTimeNs();
    for (size_t block : blocks) transfer.hashes.push_back(HashOf(block));
    return transfer;
  }

  std::shared_ptr<Task> Dump(const std::vector<size_t>& blocks, Clock::duration timeout = 60s) {
    for (size_t block : blocks) source.Fill(block, block);
    return store->Dump(TransferOf(source, blocks), timeout);
  }

  std::shared_ptr<Task> Load(const std::vector<size_t>& blocks, Clock::duration timeout = 60s) {
    return store->Load(TransferOf(target, blocks), timeout);
  }

  std::shared_ptr<Task> Lookup(const std::vector<size_t>& blocks, bool prefix = false,
                               Clock::duration timeout = 60s) {
    return store->Lookup({{partition}, TransferOf(source, blocks).hashes, prefix}, timeout);
  }

  std::vector<std::filesystem::path> Files() const {
    std::vector<std::filesystem::path> files;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(root)) {
      if (entry.is_regular_file()) files.push_back(entry.path());
    }
    return files;
  }

  Health::State State() { return store->CheckHealth().state; }

  std::string root;
  PosixOptions options;
  size_t cache_bytes = 0;
  bool mooncake = false;
  std::shared_ptr<FakeRemote> remote;
  Partition partition{{7}, 1, 2};
  std::shared_ptr<FaultyFileSystem> faults = std::make_shared<FaultyFileSystem>();
  Slots source, target;
  std::unique_ptr<Store> store;
};

}  // namespace ucm::testing
