// The fixture of the collector's tests: stores with a capacity, on a disk of any size.
#pragma once

#include <fstream>

#include "format/names.h"
#include "stages/posix/capacity/report.h"
#include "store_fixture.h"

namespace ucm::testing {

// The size of the file of one block of `CappedFixture::small`.
inline constexpr size_t kFile = 8192;

inline std::vector<std::filesystem::path> StoredFilesUnder(const std::string& root) {
  std::vector<std::filesystem::path> files;
  std::error_code racing_with_collector;
  for (std::filesystem::recursive_directory_iterator entry(root), end; entry != end;
       entry.increment(racing_with_collector)) {
    const std::string name = entry->path().filename();
    if (names::IsBlock(name, "") || names::IsChunk(name, "")) files.push_back(*entry);
  }
  return files;
}

// Reports the free space of a disk that holds `disk_files` stored files. The test can have others
// take some of them.
class SmallDisk : public FaultyFileSystem {
 public:
  explicit SmallDisk(std::string root) : root_(std::move(root)) {}

  int Space(const std::string&, DiskSpace& space) override {
    const size_t stored = StoredFilesUnder(root_).size();
    space = {1, (disk_files - std::min<size_t>(disk_files, stored)) * kFile, {}};
    return 0;
  }

  std::atomic<size_t> disk_files = 0;

 private:
  const std::string root_;
};

// No store is open at first.
struct CappedFixture : StoreFixture {
  explicit CappedFixture(size_t files) {
    store.reset();
    options.capacity_bytes = files * kFile;
    options.direct_io = false;
    options.lease_timeout = 600ms;
  }

  // Opens a further store, as another process would.
  std::unique_ptr<Store> Open(std::shared_ptr<FileSystem> files = LocalFileSystem()) const {
    return std::make_unique<Store>(NewPosixStage(options, std::move(files)));
  }

  // Returns a transfer of `count` blocks of a chain, starting at block `first`.
  Transfer Chain(size_t first, size_t count, Use use = {WallTimeNs(), 0}) const {
    Transfer transfer{{partition, {}, use}, small.memory, std::vector<size_t>(count), {0, 1}};
    for (size_t i = 0; i < count; ++i) transfer.hashes.push_back(HashOf(first + i));
    return transfer;
  }

  static void Save(Store& writer, const Transfer& transfer) {
    const auto task = writer.Dump(transfer, 60s);
    task->Wait();
    REQUIRE(task->Error() == "");
    REQUIRE(task->Outcomes() == Outcomes(transfer.hashes.size(), kOk));
  }
  void Save(const Transfer& transfer) { Save(*store, transfer); }

  // Makes files as a server does that keeps no tally. Each is a second older than the next, and the
  // last was used `age` ago.
  void Plant(size_t first, size_t count, Clock::duration age = 1h, size_t size = kFile) const {
    const auto last = std::filesystem::file_time_type::clock::now() - age;
    for (size_t i = 0; i < count; ++i) {
      const std::filesystem::path path = PathOf(first + i), temporary = path.string() + ".new";
      std::filesystem::create_directories(path.parent_path());
      std::ofstream{temporary};
      std::filesystem::resize_file(temporary, size);
      std::filesystem::last_write_time(temporary, last - 1s * (count - 1 - i));
      std::filesystem::rename(temporary, path);
    }
  }

  std::filesystem::path PathOf(size_t block) const {
    return names::BlockPath(root, {HashOf(block), partition});
  }
  size_t Stored(size_t first, size_t count) const {
    return std::ranges::count_if(
        Range(count), [&](size_t i) { return std::filesystem::exists(PathOf(first + i)); });
  }
  size_t Stored() const { return StoredFilesUnder(root).size(); }

  std::string LeasePath() const { return root + "/ucm-adapt-collector/lease"; }
  // Returns a report with no holder if the file is absent or torn.
  capacity::Report Lease() const {
    std::ifstream file(LeasePath());
    const std::string text(std::istreambuf_iterator<char>(file), {});
    return capacity::Decode(text).value_or(capacity::Report{});
  }
  void WriteLease(const std::string& text) const {
    std::filesystem::create_directories(root + "/ucm-adapt-collector/tallies");
    std::ofstream(LeasePath()) << text;
  }
  // Waits for a report from a collector other than `other`, and returns its id.
  uint64_t AwaitCollector(uint64_t other = 0) const {
    capacity::Report report;
    REQUIRE(Eventually([&] {
      return (report = Lease()).measured && report.holder != 0 && report.holder != other;
    }));
    return report.holder;
  }

  static const Counters& CountersOf(const Store& each) { return *each.counters().at("posix"); }

  Slots small{Slots::Sizes{{100}}};
};

// Returns all the notices that the store has now, as one text.
inline std::string Notices(Store& store) {
  std::string all;
  for (const std::string& notice : store.TakeNotices()) all += notice + "\n";
  return all;
}

}  // namespace ucm::testing
