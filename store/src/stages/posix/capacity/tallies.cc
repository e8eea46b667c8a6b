#include "stages/posix/capacity/tallies.h"

#include <algorithm>
#include <string_view>
#include <tuple>

#include "stages/posix/capacity/report.h"

namespace ucm::capacity {
namespace {

constexpr uint64_t Tally::* kTallyFields[] = {
    &Tally::id,         &Tally::counter,       &Tally::capacity_bytes,
    &Tally::max_age_ms, &Tally::written_bytes, &Tally::refusals};

std::string NameOf(const Tally& tally) {
  std::string name;
  for (const auto field : kTallyFields) name += std::to_string(tally.*field) + ".";
  name.pop_back();
  return name;
}

// Further fields, which a later release may add, are ignored.
std::optional<Tally> ParseTally(std::string_view name) {
  Tally tally;
  for (const auto field : kTallyFields) {
    const std::string_view text = name.substr(0, name.find('.'));
    const auto value = ParseNumber(text);
    if (!value) return std::nullopt;
    tally.*field = *value;
    name.remove_prefix(std::min(text.size() + 1, name.size()));
  }
  return tally;
}

// Zero means no limit.
uint64_t Stricter(uint64_t a, uint64_t b) { return a == 0 || b == 0 ? a + b : std::min(a, b); }

}  // namespace

int TallyFile::Publish(Tally tally) {
  FileSystem& files = directory_.files();
  tally.counter = published_ ? published_->counter + 1 : 0;
  const std::string prefix = directory_.tallies() + "/", path = prefix + NameOf(tally);
  int result = published_ ? files.Rename(prefix + NameOf(*published_), path) : -ENOENT;
  // The collector removes the tally of a process that was frozen. And on NFS, a retransmitted
  // rename reports an error although it has taken effect.
  if (IsGone(result)) {
    const int fd = directory_.Create(path);
    result = fd >= 0 ? files.Close(fd) : fd == -EEXIST ? 0 : fd;
  }
  if (result == 0) published_ = tally;
  return result;
}

bool TallyFile::IsPublished(Tally tally) const {
  if (published_) tally.counter = published_->counter;
  return tally == published_;
}

// If this fails, the next collector removes the file.
void TallyFile::Remove() {
  if (!published_) return;
  std::ignore = directory_.files().Unlink(directory_.tallies() + "/" + NameOf(*published_));
  published_.reset();
}

int TallyReader::TakeCensus(const Tally& own, Census& census) {
  std::vector<std::string> names;
  const int result = directory_.files().List(directory_.tallies(), names);
  census = {};
  for (const std::string& name : names) {
    const auto tally = ParseTally(name);
    if (tally && tally->id != own.id) others_bytes_ += Note(*tally, name, census);
  }
  has_listed_ |= result == 0 || IsGone(result);
  Tally current = own;
  current.counter = ++censuses_;
  Note(current, {}, census);
  processes_.at(own.id).is_running = true;

  const auto now = Clock::now();
  std::erase_if(processes_, [&](const auto& entry) {
    const Process& process = entry.second;
    const bool has_ended = process.tally.capacity_bytes == 0 && process.tally.max_age_ms == 0;
    if (!has_ended && now - process.moved_at <= timing_.dead_after) return false;
    // A tally that cannot be removed is remembered, or it would be taken for a newcomer's.
    const int removed = directory_.files().Unlink(directory_.tallies() + "/" + process.name);
    return removed == 0 || IsGone(removed);
  });
  for (const auto& [id, process] : processes_) {
    ++census.processes;
    census.active_processes += process.wrote_at && now - *process.wrote_at < timing_.lease_timeout;
    if (!process.is_running || now - process.moved_at > timing_.dead_after) continue;
    const Tally& tally = process.tally;
    census.capacity_bytes = Stricter(census.capacity_bytes, tally.capacity_bytes);
    census.largest_capacity_bytes = std::max(census.largest_capacity_bytes, tally.capacity_bytes);
    census.max_age_ms = Stricter(census.max_age_ms, tally.max_age_ms);
  }
  census.others_bytes = others_bytes_;
  return IsGone(result) ? 0 : result;
}

uint64_t TallyReader::Note(const Tally& tally, const std::string& name, Census& census) {
  const auto now = Clock::now();
  const auto [entry, is_new] =
      processes_.try_emplace(tally.id, Process{tally, name, now, {}, has_listed_});
  Process& process = entry->second;
  uint64_t written = 0;
  if (is_new) {
    census.has_newcomers = true;
    // An earlier listing may have missed a process that has been writing for days. It cannot have
    // written more than its allowance since the last report that counted it.
    const auto allowance = static_cast<uint64_t>(kMaxRoom * double(tally.capacity_bytes));
    if (has_listed_) written = std::min(tally.written_bytes, allowance);
  } else if (tally.counter > process.tally.counter) {
    written = tally.written_bytes - std::min(tally.written_bytes, process.tally.written_bytes);
    census.has_refusals |= tally.refusals > process.tally.refusals;
    process = {tally, name, now, process.wrote_at, true};
  }
  if (written > 0) process.wrote_at = now;
  return written;
}

}  // namespace ucm::capacity
