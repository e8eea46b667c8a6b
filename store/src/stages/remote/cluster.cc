#include "stages/remote/cluster.h"

#include <numeric>
#include <thread>

#include "format/names.h"

namespace ucm {
namespace {

using enum Remote::Call;

// How many times a write checks that its block is visible, which gives another writer of the same
// block time to finish.
constexpr int kConfirmations = 10;

std::string KeyOf(const Address& address) {
  return names::NamespacePath(address.partition) + "/" + names::ChunkName(address);
}

}  // namespace

Status Cluster::Probe() {
  const Status status = remote_.Run(kProbe, {{std::string(names::kTopV1) + "/probe"}})[0].status;
  return status.outcome == Outcome::kMissing ? Status{} : status;
}

std::vector<Status> Cluster::Find(const std::vector<Address>& addresses) {
  std::vector<Remote::Item> items;
  for (const Address& address : addresses) items.push_back({KeyOf(address)});
  std::vector<Status> statuses;
  for (auto& result : Run(kFind, items, HealthMonitor::kLookup)) statuses.push_back(result.status);
  return statuses;
}

std::vector<Status> Cluster::Read(const std::vector<Image>& images) {
  std::vector<Remote::Item> items, damaged;
  for (const Image& image : images) items.push_back({KeyOf(image.address), image.bytes});
  std::vector<Status> statuses;
  for (const auto& [got, size] : Run(kGet, items, HealthMonitor::kRead)) {
    const auto& [address, shape, bytes] = images[statuses.size()];
    Status& status = statuses.emplace_back(got);
    if (!got.ok()) continue;
    status = size > bytes.size()
                 ? Status{Outcome::kDamaged, "it is too long"}
                 : BlockFile(shape.part_sizes()).Decode(address, bytes, size, shape.all_parts());
    if (status.ok()) continue;
    counters_.CountFault(status);
    status.error = "cannot use " + KeyOf(address) + " from Mooncake: " + status.error;
    if (status.outcome == Outcome::kDamaged) damaged.push_back({KeyOf(address)});
  }
  for (const auto& [status, _] : Run(kRemove, damaged, HealthMonitor::kWrite)) {
    if (status.error.empty()) continue;
    health_.Notice("remove", "cannot remove a damaged block: " + status.error);
  }
  return statuses;
}

std::vector<Status> Cluster::Write(const std::vector<Image>& images) {
  std::vector<Status> statuses(images.size());
  std::vector<size_t> unfinished(images.size());
  std::iota(unfinished.begin(), unfinished.end(), 0);
  // Makes one call for the unfinished blocks. Only those whose outcome is `continue_on` stay
  // unfinished.
  const auto step = [&](Remote::Call call, Outcome continue_on) {
    std::vector<Remote::Item> items;
    for (size_t i : unfinished) {
      items.push_back({KeyOf(images[i].address)});
      if (call == kPut) items.back().bytes = images[i].bytes;
    }
    const auto results =
        Run(call, items, call == kPut ? HealthMonitor::kWrite : HealthMonitor::kLookup);
    for (size_t k = 0; k < unfinished.size(); ++k) statuses[unfinished[k]] = results[k].status;
    std::erase_if(unfinished, [&](size_t i) { return statuses[i].outcome != continue_on; });
  };

  step(kFind, Outcome::kMissing);
  step(kPut, Outcome::kOk);
  // A put also succeeds when another writer has begun to put the same key, even if that writer has
  // since died. So a put counts only once the block can be found.
  const std::vector<size_t> put = unfinished;
  for (int round = 0; round < kConfirmations && !unfinished.empty(); ++round) {
    if (round > 0) std::this_thread::sleep_for(kRecheck);
    step(kFind, Outcome::kMissing);
  }
  for (size_t i : unfinished) {
    statuses[i] = {Outcome::kDropped, "another writer has an unfinished put of it in Mooncake"};
  }
  for (size_t i : put) {
    if (statuses[i].ok()) counters_.CountDump(images[i].shape.block_size());
  }
  return statuses;
}

std::vector<Remote::Result> Cluster::Run(Remote::Call call, const std::vector<Remote::Item>& items,
                                         HealthMonitor::Activity activity) {
  if (items.empty()) return {};
  auto results = remote_.Run(call, items);
  // A lost storage node fails only its own blocks, so a call counts against health only if all its
  // blocks failed.
  Status batch_status = results[0].status;
  for (const auto& [status, _] : results) {
    counters_.CountFault(status);
    if (status.outcome != Outcome::kFailed) batch_status = status;
  }
  health_.Record(activity, batch_status);
  return results;
}

}  // namespace ucm
