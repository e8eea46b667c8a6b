// How the processes of a store elect one collector, and go on when it fails.
#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>

#include "stages/posix/capacity_fixture.h"

namespace ucm::testing {
namespace {

namespace fs = std::filesystem;

// A process that cannot see or write the lease, and so collects beside its holder.
class WithoutLease : public FaultyFileSystem {
 public:
  int Open(const std::string& path, int flags) override {
    return path.ends_with("/lease") ? -EACCES : FaultyFileSystem::Open(path, flags);
  }
};

class ReadOnly : public FaultyFileSystem {
 public:
  ReadOnly() {
    for (const char* operation : {"mkdir", "rename", "unlink", "chmod", "touch"}) {
      Inject(operation, {.error = EROFS});
    }
  }

  int Open(const std::string& path, int flags) override {
    return (flags & O_ACCMODE) == O_RDONLY ? FaultyFileSystem::Open(path, flags) : -EROFS;
  }
};

}  // namespace

TEST_CASE("a report survives its encoding and no damage to it goes unnoticed") {
  const capacity::Report report{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, INT64_MAX};
  const std::string text = Encode(report), other = Encode(capacity::Report{.holder = 77});
  REQUIRE(capacity::Decode(text) == report);
  REQUIRE(text.size() == other.size());
  for (size_t at = 0; at <= text.find_last_not_of(" \n"); ++at) {
    CAPTURE(at);
    std::string flipped = text;
    flipped[at] ^= 1;
    REQUIRE_FALSE(capacity::Decode(flipped));
    REQUIRE_FALSE(capacity::Decode(text.substr(0, at)));
    const std::string torn = text.substr(0, at) + other.substr(at);
    REQUIRE((torn == other || !capacity::Decode(torn)));
  }
  // The longest values still fit.
  constexpr uint64_t m = INT64_MAX;
  REQUIRE(capacity::Decode(Encode(capacity::Report{m, m, m, m, m, m, m, m, m, m, m, m, m})));
}

TEST_CASE("only the holder of the lease lists and evicts") {
  CappedFixture fixture(200);
  fixture.options.lease_timeout = 3s;  // A pause of the test's machine must not move the lease.
  fixture.options.max_age = 2h;
  const auto holder = fixture.Open();
  const uint64_t id = fixture.AwaitCollector();
  fixture.Plant(0, 190);
  fixture.Reopen();
  fixture.Save(fixture.Chain(1000, 100));
  REQUIRE_EVENTUALLY(fixture.Stored() <= 200);
  REQUIRE(fixture.Stored(1000, 100) == 100);
  REQUIRE(fixture.Lease().holder == id);
  REQUIRE(fixture.faults->Calls("unlink") == 0);
  REQUIRE(fixture.faults->Calls("space") == 0);
  REQUIRE_EVENTUALLY(fixture.CountersOf(*fixture.store).used_bytes == fixture.Stored() * kFile);
}

TEST_CASE("the holder sweeps for the shortest age of any process in both formats") {
  CappedFixture fixture(1000);
  fixture.options.lease_timeout = 3s;
  const auto holder = fixture.Open();
  fixture.AwaitCollector();
  for (const std::optional<OwnerTag> owner : {std::optional<OwnerTag>(), {OwnerTag{1}}}) {
    fixture.partition.owner = owner;
    fixture.Plant(0, 5, 1h);
    fixture.Plant(10, 5, -1h);
  }
  fixture.options.capacity_bytes = 0;
  fixture.options.max_age = 1s;
  fixture.Reopen();
  REQUIRE_EVENTUALLY(fixture.CountersOf(*holder).expired_files == 10);
  REQUIRE(fixture.Stored() == 10);
  REQUIRE(fixture.Stored(10, 5) == 5);
  REQUIRE(fixture.faults->Calls("list") == 0);
}

TEST_CASE("a collector that closes gives the lease up at once") {
  CappedFixture fixture(100);
  fixture.options.lease_timeout = 1h;
  auto first = fixture.Open();
  const uint64_t id = fixture.AwaitCollector();
  first.reset();
  REQUIRE_EVENTUALLY(fixture.Lease().holder == 0);
  REQUIRE(fs::is_empty(fixture.root + "/ucm-adapt-collector/tallies"));
  fixture.Reopen();
  fixture.AwaitCollector(id);
}

TEST_CASE("a frozen collector loses the lease and steps down when it thaws") {
  CappedFixture fixture(100);
  fixture.Reopen();
  const uint64_t frozen = fixture.AwaitCollector();
  const auto other = fixture.Open();
  fixture.faults->Inject("*", {.hang = true});
  fixture.Save(*other, fixture.Chain(0, 150));
  REQUIRE(fixture.Stored() <= 105);
  fixture.AwaitCollector(frozen);
  fixture.faults->Heal();
  fixture.Save(fixture.Chain(200, 50));
  // Either may keep the lease, but only one of them goes on reading the free space.
  REQUIRE(Eventually([&] {
    const capacity::Report before = fixture.Lease();
    const size_t calls = fixture.faults->Calls("space");
    std::this_thread::sleep_for(300ms);
    const capacity::Report after = fixture.Lease();
    return after.holder == before.holder && after.counter > before.counter &&
           (after.holder == frozen) == (fixture.faults->Calls("space") > calls);
  }));
  REQUIRE_EVENTUALLY(fixture.Stored() <= 100);
  REQUIRE(fixture.Stored() >= 90);
}

TEST_CASE("a lease that a killed collector left is taken over whatever its time and content") {
  const std::string sound = Encode(capacity::Report{.holder = 5, .counter = 9, .measured = 1});
  for (const std::string& text : {sound, sound.substr(0, 60), ""s, std::string(100'000, '\xff')}) {
    CAPTURE(text.size());
    CappedFixture fixture(100);
    fixture.WriteLease(text);
    // The dead host's clock was a day ahead, and its capacity must not outlive it.
    fs::last_write_time(fixture.LeasePath(), fs::file_time_type::clock::now() + 24h);
    const fs::path tally = fixture.root + "/ucm-adapt-collector/tallies/5.3.8192.1.999999999.0";
    std::ofstream{tally};
    fixture.Plant(0, 120);
    fixture.options.lease_timeout = 100ms;
    fixture.Reopen();
    fixture.AwaitCollector(5);
    REQUIRE_EVENTUALLY(!fs::exists(tally));
    REQUIRE_EVENTUALLY(fixture.Stored() == 98);
    REQUIRE(Notices(*fixture.store) == "");
  }
}

TEST_CASE("a lease whose counter moves is respected although its time is old") {
  CappedFixture fixture(100);
  fixture.options.lease_timeout = 1s;
  capacity::Report report{.holder = 5};
  const auto renew = [&] {
    ++report.counter;
    std::ofstream(fixture.root + "/next") << Encode(report);
    fs::last_write_time(fixture.root + "/next", fs::file_time_type::clock::now() - 24h);
    fs::rename(fixture.root + "/next", fixture.LeasePath());
  };
  fixture.WriteLease(Encode(report));
  fixture.Reopen();
  for (const auto until = Clock::now() + 3s; Clock::now() < until; renew()) {
    std::this_thread::sleep_for(10ms);
  }
  REQUIRE(fixture.faults->Calls("read") >= 2);
  REQUIRE(fixture.faults->Calls("write") == 0);
}

TEST_CASE("a collector goes on after its directory is deleted") {
  CappedFixture fixture(100);
  const auto holder = fixture.Open();
  fixture.AwaitCollector();
  fixture.Reopen();
  fixture.Save(fixture.Chain(0, 90));
  fs::rename(fixture.root + "/ucm-adapt-collector", fixture.root + "/deleted");
  fixture.Save(fixture.Chain(100, 90));
  REQUIRE_EVENTUALLY(fixture.Stored() <= 100);
  REQUIRE(fixture.Stored() >= 90);
}

TEST_CASE("two collectors at once evict no more than one would") {
  CappedFixture fixture(500);
  fixture.Plant(0, 1000);
  const std::vector files{std::make_shared<WithoutLease>(), std::make_shared<WithoutLease>()};
  std::vector<std::unique_ptr<Store>> stores;
  for (const auto& each : files) {
    each->Inject("unlink", {.hang = true});
    stores.push_back(fixture.Open(each));
  }
  for (const auto& each : files) REQUIRE_EVENTUALLY(each->Calls("unlink") > 0);
  for (const auto& each : files) each->Heal();
  for (const auto& store : stores) {
    REQUIRE_EVENTUALLY(fixture.CountersOf(*store).used_bytes == 490 * kFile);
    REQUIRE(Notices(*store) == Containing("each process evicts by itself"));
  }
  REQUIRE(fixture.Stored() == 490);
  REQUIRE(fixture.Stored(510, 490) == 490);
  for (size_t chain : Range(10))
    fixture.Save(*stores[chain % 2], fixture.Chain(1000 + 30 * chain, 30));
  REQUIRE_EVENTUALLY(fixture.Stored() <= 500);
  REQUIRE(fixture.Stored() >= 460);
}

TEST_CASE("on a read-only mount a store with a capacity serves hits and never collects") {
  CappedFixture fixture(0);
  fixture.Reopen();
  fixture.Save(fixture.Chain(0, 20));
  fixture.faults = std::make_shared<ReadOnly>();
  fixture.options.capacity_bytes = 10 * kFile;
  fixture.Reopen();
  REQUIRE(Await(fixture.store->Load(fixture.Chain(0, 1), 60s)) == Outcomes{kOk});
  const auto save = fixture.store->Dump(fixture.Chain(100, 20), 60s);
  REQUIRE(Await(save) == Outcomes(20, kFailed));
  REQUIRE(save->Error() == EndingWith("Read-only file system"));
  REQUIRE(fixture.faults->Calls("space") == 0);
  REQUIRE(Notices(*fixture.store) == "");
}

TEST_CASE("the collector's files belong to owner and group whatever the umask") {
  CappedFixture fixture(100);
  const mode_t before = umask(077);
  fixture.Reopen();
  fixture.AwaitCollector();
  umask(before);
  REQUIRE(fs::status(fixture.LeasePath()).permissions() == fs::perms(0660));
  for (const char* directory : {"/ucm-adapt-collector", "/ucm-adapt-collector/tallies"}) {
    REQUIRE(fs::status(fixture.root + directory).permissions() == fs::perms(02770));
  }
}

}  // namespace ucm::testing
