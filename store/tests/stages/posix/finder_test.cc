// How the Posix stage's lookups share their threads.
#include "stages/posix/finder.h"

#include <thread>

#include "store_fixture.h"

namespace ucm::testing {
namespace {

// A finder on slow storage that has every file. It records the cache group of each question.
struct FinderFixture {
  explicit FinderFixture(size_t threads) : finder(OptionsWith(threads), counters, Answerer()) {}
  ~FinderFixture() {
    Allow(SIZE_MAX);
    finder.Stop();
  }

  static PosixOptions OptionsWith(size_t threads) {
    PosixOptions options{};
    options.lookup_threads = threads;
    options.max_queued_blocks = 10;
    return options;
  }

  Finder::FindFile Answerer() {
    return [this](const Address& address, bool) {
      std::unique_lock lock(mutex);
      asked.push_back(address.partition.group);
      allowed_more.wait(lock, [&, number = asked.size()] { return number <= allowed; });
      lock.unlock();
      std::this_thread::sleep_for(200us);
      return Status{};
    };
  }

  // Lets storage answer this many questions in all.
  void Allow(size_t questions) {
    std::lock_guard lock(mutex);
    allowed = questions;
    allowed_more.notify_all();
  }

  std::vector<uint32_t> Asked() {
    std::lock_guard lock(mutex);
    return asked;
  }

  std::shared_ptr<Task> Lookup(uint32_t group, size_t hashes, uint32_t shards = 1) {
    Query query{{}, std::vector<Hash>(hashes), true};
    while (shards-- > 0) query.partitions.push_back({{}, group, shards});
    const auto task = std::make_shared<Task>(hashes, 60s);
    finder.Lookup(nullptr, task, std::move(query));
    return task;
  }

  std::mutex mutex;
  std::condition_variable allowed_more;
  size_t allowed = 0;
  std::vector<uint32_t> asked;
  Counters counters;
  Finder finder;
};

}  // namespace

TEST_CASE("a short lookup goes before all the long ones that are under way") {
  FinderFixture fixture(1);
  for (uint32_t group = 0; group < 8; ++group) fixture.Lookup(group, 1000);
  fixture.Allow(200);
  REQUIRE_EVENTUALLY(fixture.Asked().size() == 201);
  const auto task = fixture.Lookup(99, 16);
  fixture.Allow(217);
  REQUIRE(Await(task) == Outcomes(16, kOk));
  const std::vector<uint32_t> asked = fixture.Asked();
  for (uint32_t group = 0; group < 8; ++group) REQUIRE(std::ranges::count(asked, group) >= 20);
}

TEST_CASE("on slow storage one lookup gets every thread, even for the shards of one chunk") {
  FinderFixture fixture(16);
  fixture.Lookup(0, 1, 64);
  fixture.Allow(20);
  REQUIRE_EVENTUALLY(fixture.Asked().size() == 20 + 16);
}

TEST_CASE("lookups beyond the queue's limit are dropped") {
  FinderFixture fixture(1);
  fixture.Lookup(0, 1);
  REQUIRE_EVENTUALLY(fixture.Asked().size() == 1);
  for (int i = 0; i < 10; ++i) REQUIRE_FALSE(fixture.Lookup(0, 1)->Done());
  REQUIRE(fixture.Lookup(0, 1)->Outcomes() == Outcomes{kDropped});
}

}  // namespace ucm::testing
