// The order in which a pool starts its jobs.
#include "core/thread_pool.h"

#include <future>
#include <string>

#include "assertions.h"

namespace ucm::testing {
namespace {

// A pool of one thread, which starts no job until Run() and notes the name of each.
class HeldPool {
 public:
  HeldPool() {
    REQUIRE(pool_.Submit([released = release_.get_future().share()] { released.wait(); }, 0));
  }

  // Queues a load of so many jobs, each of which then calls `after`.
  void Add(char name, size_t jobs, std::function<void()> after = [] {}) {
    for (size_t job = 0; job < jobs; ++job) {
      const auto run = [this, name, after] {
        order_ += name;
        after();
      };
      if (!pool_.Submit(run, 1, jobs)) order_ += '!';
    }
  }

  std::string Run() {
    std::promise<void> done;
    REQUIRE(pool_.Submit([&] { done.set_value(); }, 1, 1000));
    release_.set_value();
    done.get_future().wait();
    pool_.Stop();
    return order_;
  }

 private:
  std::promise<void> release_;
  std::string order_;
  ThreadPool pool_{"test", 1, 1000};
};

TEST_CASE("a short load overtakes a long one, and equal loads keep their order") {
  HeldPool pool;
  pool.Add('a', 4);
  pool.Add('b', 4);
  pool.Add('s', 2);
  CHECK(pool.Run() == "ssaaaabbbb");
}

TEST_CASE("a stream of short loads delays a long one by no more than its own length") {
  HeldPool pool;
  size_t left = 6;
  std::function<void()> add_short = [&] {
    if (left-- > 0) pool.Add('s', 1, add_short);
  };
  pool.Add('a', 4);
  add_short();
  CHECK(pool.Run() == "sssaaaasss");
}

}  // namespace
}  // namespace ucm::testing
