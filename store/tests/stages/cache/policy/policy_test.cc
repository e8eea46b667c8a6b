// The cache policies, alone and inside the Cache stage.
#include <cerrno>
#include <set>

#include "stages/cache/policy/policy_state.h"
#include "stages/cache/policy/use_history.h"
#include "stages/cache/policy/workloads.h"
#include "store_fixture.h"

namespace ucm::testing {
namespace {

double Hits(const Trace& trace, size_t capacity, const std::unique_ptr<CachePolicy>& policy,
            size_t chunk_blocks = 1) {
  return double(Replay(trace, capacity, *policy, chunk_blocks));
}

std::string PolicyStateAfter(const Trace& trace, size_t capacity) {
  const auto policy_state = std::make_shared<PolicyState>();
  Hits(trace, capacity, NewLearnedPolicy(policy_state));
  return policy_state->TakeSnapshot();
}

std::unique_ptr<CachePolicy> RestoredPolicy(const std::string& snapshot) {
  const auto policy_state = std::make_shared<PolicyState>();
  REQUIRE(policy_state->Restore(snapshot));
  return NewLearnedPolicy(policy_state);
}

// Passes a replay's calls to a policy, and counts for how many requests it keeps superseded tails.
struct TailWatcher final : CachePolicy {
  explicit TailWatcher(std::unique_ptr<CachePolicy> p) : policy(std::move(p)) {}

  // A replay observes each request's load, and then its save.
  void Observe(const Usage& usage) override {
    policy->Observe(usage);
    if (usage.use.time_ns != load.use.time_ns) {
      load = usage;
      requests_kept += superseded.size();
      for (size_t i = 0; i < load.hashes.size(); ++i) superseded.erase(load.AddressOf(i));
    } else if (!load.hashes.empty() && !usage.hashes.empty() &&
               load.extents.back().first == usage.extents.front().first) {
      superseded.insert(load.AddressOf(load.hashes.size() - 1));
      ++tails;
    }
  }
  void InsertOrTouch(const Address& address, Use use, size_t blocks) override {
    policy->InsertOrTouch(address, use, blocks);
  }
  void Remove(const Address& address) override {
    policy->Remove(address);
    superseded.erase(address);
  }
  std::optional<Address> ChooseVictim(const IsEvictable& is_evictable) override {
    return policy->ChooseVictim(is_evictable);
  }
  double MeanStay() const { return double(requests_kept) / double(tails); }

  const std::unique_ptr<CachePolicy> policy;
  Usage load;
  std::set<Address> superseded;
  size_t tails = 0, requests_kept = 0;
};

// A Cache stage, alone or in front of files, that is driven as an engine would drive it.
struct TierFixture : StoreFixture {
  TierFixture(size_t blocks, std::unique_ptr<CachePolicy> policy, bool posix = false)
      : StoreFixture([](PosixOptions& o) { o.direct_io = false; }) {
    store = std::make_unique<Store>(NewCacheStage({blocks * 4096, 2, 2, 1024},
                                                  posix ? NewPosixStage(options, faults) : nullptr,
                                                  std::move(policy)));
  }

  Transfer Run(const std::vector<uint64_t>& chain, size_t first, size_t end) const {
    Transfer run{{partition, {}, {now, first}}, small.memory, Range(end - first), {0, 2}};
    for (size_t i = first; i < end; ++i) run.hashes.push_back(HashOf(chain[i]));
    return run;
  }

  // Looks up, loads and saves one request. Returns the number of blocks that hit.
  size_t Serve(const std::vector<uint64_t>& chain) {
    now += 1'000'000;
    const Outcomes found =
        Await(store->Lookup({{partition}, Run(chain, 0, chain.size()).hashes}, 60s));
    const size_t hit = std::ranges::find(found, kMissing) - found.begin();
    REQUIRE(Await(store->Load(Run(chain, 0, hit), 60s)) == Outcomes(hit, kOk));
    Await(store->Dump(Run(chain, hit, chain.size()), 60s));
    return hit;
  }

  Slots small{Slots::Sizes{{8}, {8}}};
  int64_t now = WallTimeNs();
};

}  // namespace

TEST_CASE("replay counts only leading hits and optimal looks ahead") {
  const Trace trace{{1, 2}, {3}, {1, 2}, {3}, {1, 2}};
  REQUIRE(Hits(trace, 3, NewLruPolicy()) == 5);
  // The deepest block is evicted first, so the first block still hits.
  REQUIRE(Hits(trace, 2, NewLruPolicy()) == 2);
  REQUIRE(ReplayOptimal(trace, 2) == 4);
  REQUIRE(Hits({{1}, {2, 1}}, 9, NewLruPolicy()) == 0);
}

TEST_CASE("replay finds whole chunks and then the longest tail") {
  const Trace trace{{1, 2, 3, 4, 5}, {1, 2, 3, 4, 5, 6, 7}, {1, 2, 3, 4, 5, 6, 8}, {1, 2, 9}};
  REQUIRE(Hits(trace, 99, NewLruPolicy(), 4) == 5 + 5);
  // A chunk takes room for each of its blocks.
  REQUIRE(Hits(trace, 4, NewLruPolicy(), 4) == 4 + 4);
  REQUIRE(Hits(trace, 3, NewLruPolicy(), 4) == 0);
}

TEST_CASE("every policy evicts an evictable chunk that it holds whenever there is one") {
  for (const bool learned : {false, true}) {
    CAPTURE(learned);
    const auto policy = learned ? NewLearnedPolicy(nullptr) : NewLruPolicy();
    std::mt19937_64 random(1);
    std::set<Address> held;
    for (int64_t step = 0; step < 3000; ++step) {
      // Uses arrive late or twice, some chunks overlap or are inserted without Observe(), and any
      // can be removed.
      const Use use{1000 * (step - int64_t(random() % 4)), random() % 3};
      const Partition partition{{}, uint32_t(random() % 2)};
      Usage usage{partition, std::vector<Hash>(random() % 6), use};
      for (Hash& hash : usage.hashes) {
        hash = {uint8_t(random() % 100)};
        if (partition.group) usage.extents.push_back({random() % 4 * 16, 1 + random() % 16});
      }
      if (random() % 4) policy->Observe(usage);
      for (size_t i = 0; i < usage.hashes.size(); ++i) {
        policy->InsertOrTouch(*held.insert(usage.AddressOf(i)).first, usage.UseOf(i),
                              usage.ExtentOf(i).blocks);
      }
      const auto is_evictable = [busy = random() % 130](const Address& a) {
        return a.hash[0] >= busy;
      };
      while (held.size() > (step % 500 ? 40 : 0)) {
        const auto victim = policy->ChooseVictim(is_evictable);
        if (victim) {
          REQUIRE(is_evictable(*victim));
          REQUIRE(held.contains(*victim));
        } else {
          REQUIRE(std::ranges::count_if(held, is_evictable) == 0);
        }
        policy->Remove(held.extract(victim.value_or(*held.begin())).value());
      }
    }
  }
}

TEST_CASE("the learned policy's history is bounded") {
  ReuseModel model;
  UseHistory history(model);
  for (int64_t step = 1; step < 2000; ++step) {
    history.Trim(100, 10);
    history.Add({{}, {HashOf(0), HashOf(step)}, {step, 0}});
    REQUIRE(history.chunks() <= 102);
  }
  REQUIRE(history.Find({HashOf(1990), {}}) != nullptr);
  REQUIRE(history.Find({HashOf(1900), {}}) == nullptr);
}

TEST_CASE("a restored policy state gives hits at once and a damaged one is refused") {
  const std::string snapshot = PolicyStateAfter(Workloads(1, 6000).Loop(40, 8), 100);
  const Trace next = Workloads(2, 1000).Loop(40, 8);
  REQUIRE(Hits(next, 100, NewLearnedPolicy(nullptr)) == 0);
  REQUIRE(Hits(next, 100, RestoredPolicy(snapshot)) > 300);

  PolicyState policy_state;
  REQUIRE_FALSE(policy_state.Restore(""));
  REQUIRE_FALSE(policy_state.Restore(snapshot + "x"));
  REQUIRE_FALSE(policy_state.Restore(snapshot.substr(1)));
  for (size_t at = 0; at < snapshot.size(); at += at < 16 ? 1 : 997) {
    std::string damaged = snapshot;
    damaged[at] ^= 1;
    REQUIRE_FALSE(policy_state.Restore(damaged));
  }
  REQUIRE_FALSE(policy_state.TakeRestored());
  REQUIRE(policy_state.TakeSnapshot().size() == 0);
}

TEST_CASE("a policy state that was learned on single blocks serves chunks at once") {
  const std::string snapshot = PolicyStateAfter(Workloads(1, 20'000).Loop(40, 32), 400);
  const Trace next = Workloads(2, 2500).Loop(40, 32);
  REQUIRE(Hits(next, 400, RestoredPolicy(snapshot), 8) > 800);
  REQUIRE(Hits(next, 400, NewLearnedPolicy(nullptr), 8) < 400);
}

TEST_CASE("a superseded tail does not linger") {
  const Trace trace = Workloads(1, 30'000).Chat(50, 0.8);
  TailWatcher lru(NewLruPolicy()), learned(NewLearnedPolicy(nullptr));
  const size_t lru_hits = Replay(trace, 1000, lru, 8);
  REQUIRE(Replay(trace, 1000, learned, 8) > lru_hits);
  REQUIRE(learned.MeanStay() < lru.MeanStay() / 5);
}

TEST_CASE("a superseded tail stays if its prompt comes again") {
  // Each prompt is followed by an answer that never recurs, and comes again 20 prompts later.
  Trace trace;
  for (uint64_t step = 20, answer = 1 << 20; step < 1000; ++step) {
    for (const uint64_t prompt : {step - 20, step}) {
      const std::vector chain{3 * prompt, 3 * prompt + 1, 3 * prompt + 2};
      trace.insert(trace.end(), 2, chain);
      trace.back().push_back(answer++);
    }
  }
  const double best = Hits(trace, 1 << 20, NewLruPolicy(), 4);
  REQUIRE(Hits(trace, 200, NewLruPolicy(), 4) < 0.7 * best);
  REQUIRE(Hits(trace, 200, NewLearnedPolicy(nullptr), 4) > 0.9 * best);
}

TEST_CASE("the learned policy keeps part of a loop on which LRU never hits") {
  const Trace trace = Workloads(1, 6000).Loop(40, 8);
  const auto hits_with = [&](std::unique_ptr<CachePolicy> policy) {
    TierFixture tier(100, std::move(policy));
    size_t hits = 0;
    for (const auto& chain : trace) hits += tier.Serve(chain);
    return hits;
  };
  REQUIRE(hits_with(NewLruPolicy()) == 0);
  REQUIRE(hits_with(NewLearnedPolicy(nullptr)) > 1500);
}

TEST_CASE("the learned policy keeps blocks that are prefetched or loaded in part") {
  // On this trace, the policy learns to evict new blocks first.
  const Trace trace = Workloads(1, 3000).Loop(10, 8);
  for (const bool prefetch : {true, false}) {
    CAPTURE(prefetch);
    TierFixture tier(30, RestoredPolicy(PolicyStateAfter(trace, 30)), true);
    const std::vector<uint64_t> stored{9001, 9002, 9003, 9004, 9005, 9006, 9007, 9008};
    tier.Serve(stored);
    tier.store->ClearMemoryTier();
    for (const auto& chain : std::span(trace).first(300)) tier.Serve(chain);

    tier.now += 1'000'000;
    Transfer ahead = tier.Run(stored, 0, 8);
    ahead.parts = {0, 1};
    if (prefetch) ahead.slots.clear();
    Await(prefetch ? tier.store->Prefetch(ahead, 60s) : tier.store->Load(ahead, 60s));
    tier.Serve({9101, 9102, 9103, 9104, 9105, 9106});
    tier.faults->Inject("read", {.error = EIO});
    REQUIRE(Await(tier.store->Load(tier.Run(stored, 0, 8), 60s)) == Outcomes(8, kOk));
  }
}

// The tests below are single-threaded, and too slow for a build with sanitizers.
#ifdef NDEBUG

TEST_CASE("the learned policy is within 1% of LRU on every workload and mostly above it") {
  size_t chunk_blocks = 1, runs = 0, well_above = 0;
  SUBCASE("single blocks") {}
  SUBCASE("chunks with tails") { chunk_blocks = 4; }
  for (const auto& [shape, trace] : Workloads(7, 50'000).All()) {
    for (size_t capacity : {300, 1000, 3000}) {
      CAPTURE(capacity);
      const double lru = Hits(trace, capacity, NewLruPolicy(), chunk_blocks);
      const double learned = Hits(trace, capacity, NewLearnedPolicy(nullptr), chunk_blocks);
      CAPTURE(shape);
      REQUIRE(learned >= 0.99 * lru);
      ++runs;
      well_above += learned > 1.05 * lru;
    }
  }
  REQUIRE(well_above > runs / 2);
}

TEST_CASE("a misled policy does not keep losing to LRU") {
  const Trace trace = Workloads(1, 400'000).ThereAndBack(50, 300, 10);
  REQUIRE(Hits(trace, 2000, NewLearnedPolicy(nullptr)) > 0.99 * Hits(trace, 2000, NewLruPolicy()));
}

TEST_CASE("the learned policy gains at every time scale") {
  for (size_t scale : {1, 4, 16}) {
    CAPTURE(scale);
    const Trace trace = Workloads(3, 20'000 * scale).Chat(50 * scale, 1, 3);
    const size_t capacity = 120 * scale;
    REQUIRE(Hits(trace, capacity, NewLearnedPolicy(nullptr)) >
            1.3 * Hits(trace, capacity, NewLruPolicy()));
  }
}

TEST_CASE("the learned policy recovers from the state of another workload") {
  const std::string snapshot = PolicyStateAfter(Workloads(1, 100'000).Loop(300, 16), 1000);
  const Trace trace = Workloads(2, 100'000).Chat(50, 0.7);
  REQUIRE(Hits(trace, 1000, RestoredPolicy(snapshot)) > 0.99 * Hits(trace, 1000, NewLruPolicy()));
}

#endif

}  // namespace ucm::testing
