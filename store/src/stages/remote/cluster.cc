#include "stages/remote/cluster.h"

#include <numeric>
#include <thread>

#include "format/names.h"
#include "stages/batch.h"

namespace ucm {
namespace {

using enum Remote::Call;

// How many times a write checks that its chunk is visible, which gives another writer of the same
// chunk time to finish.
constexpr int kConfirmations = 10;

std::string KeyOf(const Cluster::Image& image) {
  return names::ChunkKey(image.file.header().address);
}

// `size` is that of the value, which is in the image only if it fits.
Cluster::Value Decode(const Cluster::Image& image, size_t size, size_t most_room) {
  ChunkHeader header{image.file.header().address};
  const auto needs = [&](size_t room) -> Cluster::Value {
    if (!header.address.partition.owner) return {{Outcome::kDamaged, "it is too long"}};
    if (room > most_room) return {{Outcome::kFailed, "it is larger than the memory's chunks"}};
    return {{Outcome::kDropped, std::string(kQueueFull)}, room};
  };
  if (size > image.bytes.size()) return needs(AlignUp(size));
  if (Status status = header.Parse(image.bytes.first(size)); !status.ok()) return {status};
  const ChunkFile file(header);
  if (Status status = file.Serves(image.file); !status.ok()) return {status};
  const size_t decoded_size = AlignUp(header.size + file.RawSize(file.all_parts()));
  if (decoded_size > image.bytes.size()) return needs(decoded_size);
  return {file.DecodeAll(image.bytes, size), 0, image.bytes.data() + header.size, header.extent};
}

}  // namespace

Status Cluster::Probe() {
  const Status status = remote_.Run(kProbe, {{std::string(names::kTopV1) + "/probe"}})[0].status;
  return status.outcome == Outcome::kMissing ? Status{} : status;
}

std::vector<Status> Cluster::Find(const std::vector<Address>& addresses) {
  std::vector<Remote::Item> items;
  for (const Address& address : addresses) items.push_back({names::ChunkKey(address)});
  std::vector<Status> statuses;
  for (auto& result : Run(kFind, items, HealthMonitor::kLookup)) statuses.push_back(result.status);
  return statuses;
}

std::vector<Cluster::Value> Cluster::Read(const std::vector<Image>& images, size_t most_room) {
  std::vector<Remote::Item> items, useless;
  for (const Image& image : images) items.push_back({KeyOf(image), image.bytes});
  std::vector<Value> values;
  for (const auto& [got, size] : Run(kGet, items, HealthMonitor::kRead)) {
    const Image& image = images[values.size()];
    Value& value = values.emplace_back(got.ok() ? Decode(image, size, most_room) : Value{got});
    Status& status = value.status;
    if (!got.ok() || status.ok() || value.room > 0) continue;
    counters_.CountFault(status, image.file.header().extent.blocks);
    // Padding can hide that a value has fewer blocks, in which case no write would replace it.
    const bool is_short_but_padded = status.error.empty() && size >= image.file.size();
    if (status.outcome == Outcome::kDamaged || is_short_but_padded)
      useless.push_back({KeyOf(image)});
    if (!status.error.empty()) {
      status.error = "cannot use " + KeyOf(image) + " from Mooncake: " + status.error;
    }
  }
  Remove(useless);
  return values;
}

std::vector<Status> Cluster::Write(const std::vector<Image>& images) {
  std::vector<Status> statuses(images.size());
  std::vector<size_t> unfinished(images.size());
  std::iota(unfinished.begin(), unfinished.end(), 0);
  // Makes one call for the unfinished chunks. Only those whose outcome is `continue_on` stay
  // unfinished.
  const auto step = [&](Remote::Call call, Outcome continue_on) {
    std::vector<Remote::Item> items;
    for (size_t i : unfinished) {
      items.push_back({KeyOf(images[i])});
      if (call == kPut) items.back().bytes = images[i].bytes;
    }
    const auto results =
        Run(call, items, call == kPut ? HealthMonitor::kWrite : HealthMonitor::kLookup);
    for (size_t k = 0; k < unfinished.size(); ++k) statuses[unfinished[k]] = results[k].status;
    std::erase_if(unfinished, [&](size_t i) { return statuses[i].outcome != continue_on; });
  };

  step(kFind, Outcome::kMissing);
  for (const size_t i : RemoveShorter(images, statuses)) unfinished.push_back(i);
  step(kPut, Outcome::kOk);
  // A put also succeeds when another writer has begun to put the same key, even if that writer has
  // since died. So a put counts only once the chunk can be found.
  const std::vector<size_t> put = unfinished;
  for (int round = 0; round < kConfirmations && !unfinished.empty(); ++round) {
    if (round > 0) std::this_thread::sleep_for(kRecheck);
    step(kFind, Outcome::kMissing);
  }
  for (size_t i : unfinished) {
    statuses[i] = {Outcome::kDropped, "another writer has an unfinished put of it in Mooncake"};
  }
  for (size_t i : put) {
    const ChunkFile& file = images[i].file;
    if (statuses[i].ok())
      counters_.CountDump(file.header().extent.blocks, file.RawSize(file.all_parts()));
  }
  return statuses;
}

// A put never replaces a value. Values are not compressed, so a smaller one has fewer blocks.
std::vector<size_t> Cluster::RemoveShorter(const std::vector<Image>& images,
                                           const std::vector<Status>& found) {
  std::vector<size_t> stored, removed;
  std::vector<Remote::Item> items, shorter;
  for (size_t i = 0; i < images.size(); ++i) {
    if (!found[i].ok() || images[i].file.header().extent.blocks == 1) continue;
    stored.push_back(i);
    items.push_back({KeyOf(images[i])});
  }
  const auto results = Run(kSize, items, HealthMonitor::kLookup);
  for (size_t k = 0; k < stored.size(); ++k) {
    if (!results[k].status.ok() || results[k].size >= images[stored[k]].file.size()) continue;
    removed.push_back(stored[k]);
    shorter.push_back(items[k]);
  }
  Remove(shorter);
  return removed;
}

void Cluster::Remove(const std::vector<Remote::Item>& items) {
  for (const auto& [status, _] : Run(kRemove, items, HealthMonitor::kWrite)) {
    if (status.error.empty()) continue;
    health_.Notice("remove", "cannot remove a damaged or outgrown value: " + status.error);
  }
}

std::vector<Remote::Result> Cluster::Run(Remote::Call call, const std::vector<Remote::Item>& items,
                                         HealthMonitor::Activity activity) {
  if (items.empty()) return {};
  auto results = remote_.Run(call, items);
  // A lost storage node fails only its own chunks, so a call counts against health only if all its
  // chunks failed.
  Status batch_status = results[0].status;
  for (const auto& [status, _] : results) {
    counters_.CountFault(status);
    if (status.outcome != Outcome::kFailed) batch_status = status;
  }
  health_.Record(activity, batch_status);
  return results;
}

}  // namespace ucm
