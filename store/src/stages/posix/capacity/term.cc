#include "stages/posix/capacity/term.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace ucm::capacity {
namespace {

// Writers get the room up to this share of the limit.
constexpr double kCeiling = 1.03;
// The collector aims to report whenever this share of the limit has been written.
constexpr double kReportEvery = 0.0025;
constexpr double kPauseGrowth = 1.25;
constexpr Clock::duration kShortestReportPause = std::chrono::milliseconds(10);
// Figures from other processes are cut to these bounds, so that no conversion overflows.
constexpr double kMostBytes = 0x1p62;
constexpr uint64_t kMostMilliseconds = uint64_t{1} << 42;

uint64_t ToBytes(double bytes) { return static_cast<uint64_t>(std::clamp(bytes, 0.0, kMostBytes)); }

// Until it has measured the store, a collector assumes that it is full.
double AssumedBytes(const PosixOptions& options, const std::optional<Report>& previous) {
  return double(previous ? std::max(previous->used_bytes, previous->limit_bytes)
                         : options.capacity_bytes);
}

}  // namespace

Term::Term(const Context& context, const std::optional<Report>& previous, uint64_t peak_bytes)
    : context_(context),
      tallies_(context.directory, context.timing),
      files_(context.options.roots, context.directory.files(), context.health, context.counters),
      ledger_(AssumedBytes(context.options, previous) -
              double(context.allowance.state().counted_bytes)),
      evictor_(
          files_, ledger_, context.timing,
          [this](bool with_unfinished) {
            const Allowance::State own = context_.allowance.state();
            return others_bytes_ +
                   double(own.written_bytes + (with_unfinished ? own.writing_bytes : 0));
          },
          [this] {
            has_news_ = true;
            context_.on_demand();
          }),
      space_limit_(context.timing, double(peak_bytes), Clock::now()),
      tallied_bytes_(double(context.allowance.state().written_bytes)),
      evicted_bytes_(double(context.counters.evicted_bytes)),
      pause_(kShortestReportPause) {}

Report Term::Review(const Tally& own) {
  has_news_ = false;
  Census census;
  if (const int result = tallies_.TakeCensus(own, census); result < 0 && result != kUnmounted) {
    context_.health.Notice("tallies", Failure("list", context_.directory.tallies(), result).error +
                                          "; the store may outgrow its capacity");
  }
  others_bytes_ = double(census.others_bytes);
  const double tallied = double(census.others_bytes) + double(own.written_bytes);
  const double written = tallied - std::exchange(tallied_bytes_, tallied);

  Report report{.capacity_bytes = census.capacity_bytes,
                .largest_capacity_bytes = census.largest_capacity_bytes,
                .limit_bytes = census.capacity_bytes,
                .room_bytes = ToBytes(kMostBytes),
                .processes = census.processes,
                .active_processes = census.active_processes};
  Evictor::Orders orders{
      .limit_bytes = {},
      .max_age = std::chrono::milliseconds(std::min(census.max_age_ms, kMostMilliseconds)),
      .is_quiet = census.active_processes == 0};
  if (census.capacity_bytes > 0) {
    const double free_bytes = FreeBytes();
    report.measured = ledger_.IsMeasured();
    report.used_bytes = ToBytes(std::round(ledger_.UsedBytes(tallied)));
    if (report.measured) {
      report.limit_bytes = ToBytes(
          space_limit_.Update({Clock::now(), double(census.capacity_bytes),
                               double(report.used_bytes), free_bytes, census.has_refusals}));
    }
    report.cutoff_ns = std::max<int64_t>(ledger_.Cutoff().value_or(0), 0);
    report.room_bytes = ToBytes(Room(report, free_bytes, written));
    if (space_limit_.is_at_floor() && report.used_bytes <= report.limit_bytes)
      report.obstacle = Report::kNoSpace;
    if (evictor_.IsBlocked()) report.obstacle = Report::kCannotEvict;
    orders.limit_bytes = double(report.limit_bytes);
  }
  report.peak_bytes = ToBytes(space_limit_.peak_bytes());
  evictor_.Give(orders);
  AdjustPause(census, written, double(report.limit_bytes));
  return report;
}

Clock::duration Term::pause() const { return has_news_ ? kShortestReportPause : pause_; }

// Returns what the store can grow by until one of its file systems is full. Each root takes an
// equal share of the files, so a file system that has two of the roots fills twice as fast.
double Term::FreeBytes() {
  const double file_bytes = std::ranges::max(ledger_.MeanFileBytes());
  const std::vector<std::string>& roots = context_.options.roots;
  std::map<uint64_t, double> roots_on;
  double least = kMostBytes;
  for (const std::string& root : roots) {
    DiskSpace space;
    if (const int result = context_.directory.files().Space(root, space); result < 0) {
      if (result == kUnmounted || IsGone(result)) continue;  // The health probe reports these.
      context_.health.Notice("space " + root,
                             Failure("read the free space of", root, result).error +
                                 "; only posix_capacity_gb limits the store");
      continue;
    }
    double free_bytes = space.free_bytes ? double(*space.free_bytes) : kMostBytes;
    if (space.free_files && file_bytes > 0) {
      free_bytes = std::min(free_bytes, double(*space.free_files) * file_bytes);
    }
    least = std::min(least, free_bytes * double(roots.size()) / ++roots_on[space.device]);
  }
  return least;
}

// A store can be far above its limit, as when the capacity has been lowered. Writers then get half
// of what is evicted, so that saves go on while it shrinks.
double Term::Room(const Report& report, double free_bytes, double written_bytes) {
  const double limit = double(report.limit_bytes), most = kMaxRoom * limit;
  const double room = kCeiling * limit - double(report.used_bytes);
  const double evicted_bytes = double(context_.counters.evicted_bytes);
  const double evicted = evicted_bytes - std::exchange(evicted_bytes_, evicted_bytes);
  credit_bytes_ = room > 0 ? 0 : std::min(credit_bytes_ + evicted / 2 - written_bytes, most);
  return std::min({std::max(room, credit_bytes_), most, free_bytes});
}

void Term::AdjustPause(const Census& census, double written_bytes, double limit_bytes) {
  const Timing& timing = context_.timing;
  const double aim = kReportEvery * limit_bytes;
  const double factor = aim > 0 && written_bytes > aim ? aim / written_bytes : kPauseGrowth;
  pause_ =
      std::chrono::duration_cast<Clock::duration>(pause_ * (census.has_newcomers ? 0 : factor));
  pause_ = std::max(pause_, kShortestReportPause);
  pause_ = std::min(pause_, census.active_processes > 0 ? timing.busy_report : timing.idle_report);
}

}  // namespace ucm::capacity
