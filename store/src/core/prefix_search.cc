#include "core/prefix_search.h"

#include <algorithm>
#include <utility>

namespace ucm {
namespace {

// The fewest chunks at the end of a sampled hit that are looked for in every partition. A rank's
// writers finish in no order, so a save that is under way has holes behind its furthest chunk.
constexpr size_t kMinCheckedChunks = 8;

// A search has up to three kinds of round:
//
// 1. It goes forwards through the whole chunks, up to the first that is absent. Unless it has to be
//    exact, it asks about one partition for each chunk, and about the next partition for the next.
// 2. After such sampling, it asks about the other partitions of the last chunks found. A hole
//    shortens the hit, and this round is repeated until the hit ends in enough complete chunks.
// 3. It asks about the tails of the chunk after the hit, and takes the longest.
//
// Chunks are numbered from the one that has the query's first block, and blocks from that block.
// The tasks own the search, through their callbacks. Thread-safe.
class PrefixSearch : public std::enable_shared_from_this<PrefixSearch> {
 public:
  PrefixSearch(std::shared_ptr<StageGate> gate, const std::shared_ptr<Task>& result,
               PrefixQuery query, Clock::time_point deadline)
      : gate_(std::move(gate)),
        result_(result),
        query_(std::move(query)),
        deadline_(deadline),
        offset_(query_.first % query_.chunk_blocks),
        samples_(!query_.exact && !query_.fresh && query_.partitions.size() > 1),
        found_by_(query_.hashes.size()) {}

  void AskAboutWholeChunks() {
    const size_t chunks = (offset_ + query_.hashes.size()) / query_.chunk_blocks;
    if (chunks == 0) return AskAboutTails(0);
    const auto scope = samples_ ? Query::Scope::kSample : Query::Scope::kAll;
    Ask(ChunkRound(0, chunks, scope), [this](size_t round, Task& task) {
      const auto [found, next] = task.Prefix();
      if (!Advance(round, task, BlocksBefore(found), next)) return;
      samples_ ? CheckLastChunks(found, found) : AskAboutTails(found);
    });
  }

  // Counts the lookup in every stage that it reached, and stops the round that is running. Only the
  // first call has an effect.
  void End(size_t found_blocks) {
    std::unique_lock lock(mutex_);
    if (std::exchange(ended_, true)) return;
    size_t asked = query_.hashes.size();
    for (const auto& stage : stages_) {
      size_t hits = 0;
      for (size_t chunk = 0; BlocksBefore(chunk) < found_blocks; ++chunk) {
        const size_t end = std::min(BlocksBefore(chunk + 1), found_blocks);
        if (found_by_[end - 1] == stage.get()) hits += end - BlocksBefore(chunk);
      }
      stage->lookup_blocks += asked;
      stage->lookup_hits += hits;
      asked -= hits;
    }
    const auto running = running_.lock();
    lock.unlock();
    if (running) running->Cancel();
  }

 private:
  // One plain lookup. Its hash i is the search's hash `blocks[i]`.
  struct Round final : LookupObserver {
    void Reached(const std::shared_ptr<Counters>& stage) override {
      std::lock_guard lock(search->mutex_);
      if (std::ranges::count(search->stages_, stage) == 0) search->stages_.push_back(stage);
    }
    void Found(const Counters& stage, size_t hash) override {
      std::lock_guard lock(search->mutex_);
      search->found_by_[blocks[hash]] = &stage;
    }

    std::shared_ptr<PrefixSearch> search;
    std::vector<size_t> blocks;
  };

  size_t BlocksBefore(size_t chunk) const {
    return chunk == 0 ? 0 : chunk * query_.chunk_blocks - offset_;
  }

  Query RoundOf(std::vector<size_t> blocks) {
    Query query{query_.partitions, {}, false, query_.fresh};
    for (const size_t block : blocks) query.hashes.push_back(query_.hashes[block]);
    const auto round = std::make_shared<Round>();
    round->search = shared_from_this();
    round->blocks = std::move(blocks);
    query.observer = round;
    return query;
  }

  Query ChunkRound(size_t begin, size_t end, Query::Scope scope) {
    std::vector<size_t> last_blocks;
    for (size_t chunk = begin; chunk < end; ++chunk)
      last_blocks.push_back(BlocksBefore(chunk + 1) - 1);
    Query query = RoundOf(std::move(last_blocks));
    query.prefix = scope != Query::Scope::kAllButSample;
    query.scope = scope;
    query.rotation = query_.first / query_.chunk_blocks + begin;
    return query;
  }

  // The hit has `chunks` chunks so far, and those from `complete_from` on are in every partition.
  // Each partition was sampled once in any run of as many chunks as there are partitions. So if a
  // sample fell in a partition's long hole, that hole starts within the chunks that are checked.
  void CheckLastChunks(size_t chunks, size_t complete_from) {
    const size_t checked = std::max(kMinCheckedChunks, query_.partitions.size());
    const size_t begin = chunks - std::min(chunks, checked);
    if (begin >= complete_from) return AskAboutTails(chunks);
    Ask(ChunkRound(begin, complete_from, Query::Scope::kAllButSample),
        [=, this](size_t round, Task& task) {
          const auto [complete, next] = task.Prefix();
          const bool has_hole = next != Outcome::kOk && next != Outcome::kPending &&
                                next != Outcome::kExpired && next != Outcome::kCancelled;
          const size_t kept = has_hole ? begin + complete : chunks;
          if (Advance(round, task, BlocksBefore(kept), next)) CheckLastChunks(kept, begin);
        });
  }

  // The longest tail is asked about first, and is the answer as soon as it is found.
  void AskAboutTails(size_t chunk) {
    const size_t begin = BlocksBefore(chunk);
    const size_t end = std::min(BlocksBefore(chunk + 1) - 1, query_.hashes.size());
    if (begin >= end) return Finish();
    std::vector<size_t> last_blocks;
    for (size_t block = end; block-- > begin;) last_blocks.push_back(block);
    Ask(RoundOf(std::move(last_blocks)), [=, this](size_t round, Task& task) {
      const std::vector<Outcome> outcomes = task.Outcomes();
      const auto longest = std::ranges::find(outcomes, Outcome::kOk);
      Outcome longer = Outcome::kMissing;
      for (auto each = outcomes.begin(); each != longest && longer != Outcome::kPending; ++each) {
        if (*each != Outcome::kMissing) longer = *each;
      }
      if (Advance(round, task, end - (longest - outcomes.begin()), longer)) Finish();
    });
  }

  // Starts a round. `progress` is called whenever the round has a new answer.
  void Ask(Query query, std::function<void(size_t round, Task&)> progress) {
    const auto task = std::make_shared<Task>(query.hashes.size(), deadline_ - Clock::now());
    std::unique_lock lock(mutex_);
    if (ended_) return;
    task->OnSettled([self = shared_from_this(), round = round_,
                     progress = std::move(progress)](Task& each) { progress(round, each); });
    running_ = task;
    lock.unlock();
    gate_->Lookup(task, std::move(query));
  }

  // Records that the hit has this many blocks, and that `next` is why it has no more. Returns true,
  // to one caller only, if that ends the round and the search goes on.
  bool Advance(size_t round, Task& task, size_t blocks, Outcome next) {
    const bool is_answer = next == Outcome::kOk || next == Outcome::kMissing;
    const bool is_over = next != Outcome::kPending;
    const std::string error = is_over && !is_answer ? task.Error() : "";
    const auto result = result_.lock();
    std::unique_lock lock(mutex_);
    if (ended_ || round != round_) return false;
    // Callbacks can overtake each other, so one for a round that is not over may be out of date.
    found_blocks_ = is_over ? blocks : std::max(found_blocks_, blocks);
    if (result) result->Presume(found_blocks_);
    if (!is_over) return false;
    ++round_;
    if (!is_answer && rest_.outcome == Outcome::kMissing) rest_ = {next, error};
    lock.unlock();
    task.Cancel();
    // Storage that has failed is not asked again. Storage that drops lookups costs nothing to ask,
    // and a stage in front of it may have the answer.
    if (is_answer || next == Outcome::kDropped) return true;
    Finish();
    return false;
  }

  void Finish() {
    std::unique_lock lock(mutex_);
    const size_t found = found_blocks_;
    const Status rest = rest_;
    lock.unlock();
    End(found);
    if (const auto result = result_.lock()) {
      result->SettleFrom(found, rest.outcome, rest.error);
      result->SettleFrom(0, Outcome::kOk);
    }
  }

  const std::shared_ptr<StageGate> gate_;
  const std::weak_ptr<Task> result_;
  const PrefixQuery query_;
  const Clock::time_point deadline_;
  const size_t offset_;  // The position of the query's first block in its chunk.
  const bool samples_;
  std::mutex mutex_;

  // Guarded by mutex_:
  size_t round_ = 0;
  std::weak_ptr<Task> running_;
  size_t found_blocks_ = 0;
  Status rest_{Outcome::kMissing};  // The outcome of the blocks after the hit.
  bool ended_ = false;
  std::vector<std::shared_ptr<Counters>> stages_;  // In the order of the pipeline.
  std::vector<const Counters*> found_by_;          // The stage that found each hash, or null.
};

}  // namespace

void StageGate::Lookup(const std::shared_ptr<Task>& task, Query query) {
  std::lock_guard lock(mutex_);
  stage_ ? stage_->Lookup(task, std::move(query)) : task->Cancel();
}

void StageGate::Close() {
  std::lock_guard lock(mutex_);
  stage_ = nullptr;
}

void StartPrefixSearch(std::shared_ptr<StageGate> gate, const std::shared_ptr<Task>& task,
                       PrefixQuery query, Clock::time_point deadline) {
  const auto search =
      std::make_shared<PrefixSearch>(std::move(gate), task, std::move(query), deadline);
  task->OnSettled([search](Task& result) { search->End(result.Prefix().first); });
  search->AskAboutWholeChunks();
}

}  // namespace ucm
