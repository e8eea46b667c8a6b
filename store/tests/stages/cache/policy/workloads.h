// Generates seeded traces of many workloads. Each trace has about `uses` block uses.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <string>

#include "stages/cache/policy/replay.h"

namespace ucm::testing {

class Workloads {
 public:
  Workloads(uint64_t seed, size_t uses) : random_(seed), uses_(uses) {}

  // Documents of skewed popularity, each followed by a question that never recurs. Each of the
  // `phases` has its own documents.
  Trace Zipf(size_t documents, size_t longest, size_t question, size_t phases = 1) {
    return Fill([&](double done) {
      const size_t phase = static_cast<size_t>(done * double(phases));
      return Extended(Document(phase * documents + Skewed(documents), longest), question);
    });
  }

  // Documents of equal popularity, among which no policy can choose.
  Trace Uniform(size_t documents, size_t longest, size_t phases = 1) {
    return Fill([&](double done) {
      const size_t phase = static_cast<size_t>(done * double(phases));
      return Document(phase * documents + Below(documents), longest);
    });
  }

  // A sliding working set, in which the blocks with the most past uses have the fewest uses left.
  Trace Drift(size_t documents, size_t longest) {
    size_t step = 0;
    return Fill([&](double) { return Document(++step / 6 + Below(documents), longest); });
  }

  Trace Loop(size_t documents, size_t longest) {
    size_t step = 0;
    return Fill([&](double) { return Document(step++ % documents, longest); });
  }

  // Batches of documents, each read forwards and then backwards. LRU suits that, and the two
  // sizes of batch keep misleading a policy that goes by ages.
  Trace ThereAndBack(size_t few, size_t many, size_t blocks) {
    Trace left;
    size_t unread = 0;
    return Fill([&](double) {
      if (left.empty() && unread == 0) unread = Below(2) ? few : many;
      if (unread > 0) {
        --unread;
        return left.emplace_back(Extended({}, blocks));
      }
      Chain chain = std::move(left.back());
      left.pop_back();
      return chain;
    });
  }

  // Popular documents, and bursts of others that are read once.
  Trace Scans(size_t documents, size_t longest) {
    size_t step = 0;
    return Fill([&](double) {
      return ++step % 900 < 300 ? Extended({}, longest) : Document(Skewed(documents), longest);
    });
  }

  // Each document comes exactly twice, about `gap` requests apart.
  Trace Twice(size_t gap, size_t longest) {
    return Sessions(gap, [&](Chain& chain, size_t turn) {
      if (turn == 0) chain = Extended({}, 1 + Below(longest));
      return turn == 0;
    });
  }

  // Conversations under a few system prompts. After each turn a conversation continues with the
  // probability `stay`, up to `most_turns`.
  Trace Chat(size_t gap, double stay, size_t most_turns = 40) {
    return Sessions(gap, [&](Chain& chain, size_t turn) {
      chain = Extended(turn ? chain : Document(Skewed(8), 4), 1 + Below(turn ? 3 : 10));
      return turn + 1 < most_turns && Unit() < stay;
    });
  }

  // Conversations of very unequal lengths and paces, in which the longer ones tend to go on.
  Trace UnevenChat(size_t gap, size_t longest) {
    return Sessions(gap, [&](Chain& chain, size_t turn) {
      chain = Extended(turn ? chain : Document(0, 1), 1 + Skewed(turn ? longest / 8 : longest));
      return turn < 20 && Unit() < (turn ? 0.6 : 0.25);
    });
  }

  // Agents that go back to any point of a recent chain, and branch from there.
  Trace Branches(size_t recent) {
    Trace made;
    return Fill([&](double) {
      Chain chain;
      if (!made.empty() && Below(8)) {
        chain = made[made.size() - 1 - Below(std::min(recent, made.size()))];
        chain.resize(chain.size() - Below(chain.size() / 2 + 1));
      }
      return made.emplace_back(Extended(chain, 1 + Below(6)));
    });
  }

  // Returns every workload by name. The last three change midway, which makes what the policy has
  // learned wrong.
  std::map<std::string, Trace> All() {
    const auto then = [](Trace first, const Trace& second) {
      first.insert(first.end(), second.begin(), second.end());
      return first;
    };
    Workloads half(random_(), uses_ / 2);
    return {
        {"zipf", Zipf(3000, 12, 0)},
        {"zipf of single blocks", Zipf(20000, 1, 0)},
        {"zipf with questions", Zipf(1000, 30, 2)},
        {"shifting zipf", Zipf(1000, 12, 1, 8)},
        {"uniform", Uniform(500, 16)},
        {"shifting uniform", Uniform(150, 16, 10)},
        {"drift", Drift(200, 12)},
        {"loop", Loop(300, 16)},
        {"scans", Scans(500, 12)},
        {"twice", Twice(200, 16)},
        {"chat", Chat(200, 0.7)},
        {"chat of three turns", Chat(100, 1, 3)},
        {"uneven chat", UnevenChat(150, 120)},
        {"quick uneven chat", UnevenChat(15, 120)},
        {"agents", Chat(20, 0.95)},
        {"branches", Branches(200)},
        {"zipf, then twice", then(half.Zipf(1000, 12, 2), half.Twice(60, 16))},
        {"loop, then chat", then(half.Loop(300, 16), half.Chat(50, 0.7))},
        {"twice, then drift", then(half.Twice(200, 16), half.Drift(100, 12))},
    };
  }

 private:
  using Chain = std::vector<uint64_t>;

  // These replace the standard distributions, whose results differ between C++ libraries.
  size_t Below(size_t bound) { return random_() % bound; }
  double Unit() { return double(random_() >> 11) * 0x1p-53; }
  size_t Skewed(size_t count) { return static_cast<size_t>(std::pow(double(count), Unit())) - 1; }

  static Chain Document(size_t number, size_t longest) {
    Chain chain(1 + (number * 0x9E3779B97F4A7C15 >> 40) % longest);
    for (size_t i = 0; i < chain.size(); ++i) chain[i] = number * 64 + i;
    return chain;
  }

  Chain Extended(Chain chain, size_t blocks) {
    while (blocks-- > 0) chain.push_back(fresh_++);
    return chain;
  }

  Trace Fill(auto request) {
    Trace trace;
    for (size_t used = 0; used < uses_; used += trace.back().size()) {
      trace.push_back(request(double(used) / double(uses_)));
    }
    return trace;
  }

  // `next` makes a session's next request, and says whether another follows.
  Trace Sessions(size_t gap, auto next) {
    std::multimap<size_t, std::pair<Chain, size_t>> waiting;
    size_t now = 0;
    return Fill([&](double) {
      const bool due = !waiting.empty() && waiting.begin()->first <= now;
      auto [chain, turn] =
          due ? waiting.extract(waiting.begin()).mapped() : std::pair<Chain, size_t>();
      const double pause = -std::log((1 - Unit()) * (1 - Unit())) / 2 * double(gap);
      if (next(chain, turn)) waiting.insert({now + static_cast<size_t>(pause), {chain, turn + 1}});
      ++now;
      return chain;
    });
  }

  std::mt19937_64 random_;
  const size_t uses_;
  uint64_t fresh_ = uint64_t{1} << 40;
};

}  // namespace ucm::testing
