#include "ucm/placement.h"

#include <linux/mempolicy.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <mutex>
#include <set>
#include <system_error>

#include "core/affinity.h"
#include "core/anonymous_mapping.h"

namespace ucm {
namespace {

// A bitmap of CPUs or NUMA nodes, in the kernel's format. cpu_set_t would be limited to 1024 CPUs.
using Mask = std::vector<unsigned long>;
constexpr size_t kWordBits = sizeof(unsigned long) * CHAR_BIT;

Mask ToMask(const std::vector<unsigned>& members) {
  Mask mask;
  for (unsigned member : members) {
    if (mask.size() <= member / kWordBits) mask.resize(member / kWordBits + 1);
    mask[member / kWordBits] |= 1UL << member % kWordBits;
  }
  return mask;
}

// The process-wide settings, and the ids of the store threads. `mutex` guards the other members.
struct Placement {
  std::mutex mutex;
  Mask cpus;
  Mask nodes;
  std::set<pid_t> threads;
};

// The object is never destroyed, because a stuck thread can outlive main(). A forked child gets a
// new one, or it would set the affinity of its parent's threads.
Placement& Current() {
  static Placement* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Placement; });
    return new Placement;
  }();
  return *current;
}

pid_t ThisThread() { return static_cast<pid_t>(syscall(SYS_gettid)); }

bool SetAffinity(pid_t thread, const Mask& cpus) {
  return syscall(SYS_sched_setaffinity, thread, cpus.size() * sizeof(cpus[0]), cpus.data()) == 0;
}

// The policy is MPOL_PREFERRED, because under MPOL_BIND the kernel would kill the process when the
// node is full.
bool PreferNodes(std::span<std::byte> pages, const Mask& nodes) {
  const size_t bits = nodes.size() * kWordBits + 1;  // mbind reads one bit fewer than this.
  return syscall(SYS_mbind, pages.data(), pages.size(), MPOL_PREFERRED, nodes.data(), bits, 0) == 0;
}

}  // namespace

void PlaceThreads(const std::vector<unsigned>& cpus) {
  Placement& placement = Current();
  std::lock_guard lock(placement.mutex);
  placement.cpus = ToMask(cpus);
  if (cpus.empty()) return;
  for (pid_t thread : placement.threads) {
    if (!SetAffinity(thread, placement.cpus)) {
      throw std::system_error(errno, std::generic_category(), "sched_setaffinity");
    }
  }
}

void PlaceBuffers(std::optional<unsigned> node) {
  const Mask nodes = node ? ToMask({*node}) : Mask();
  const AnonymousMapping trial(1);
  if (node && !PreferNodes(trial.bytes(), nodes)) {
    throw std::system_error(errno, std::generic_category(), "mbind");
  }
  Placement& placement = Current();
  std::lock_guard lock(placement.mutex);
  placement.nodes = nodes;
}

// Errors are ignored here and in ApplyNumaPolicy(). These calls fail only if the cpuset has lost
// the chosen CPUs or node, and then the kernel's own choice is the best that is left.
ScopedAffinity::ScopedAffinity() {
  Placement& placement = Current();
  std::lock_guard lock(placement.mutex);
  placement.threads.insert(ThisThread());
  if (!placement.cpus.empty()) SetAffinity(ThisThread(), placement.cpus);
}

ScopedAffinity::~ScopedAffinity() {
  Placement& placement = Current();
  std::lock_guard lock(placement.mutex);
  placement.threads.erase(ThisThread());
}

void ApplyNumaPolicy(std::span<std::byte> pages) {
  Placement& placement = Current();
  std::lock_guard lock(placement.mutex);
  if (!placement.nodes.empty()) PreferNodes(pages, placement.nodes);
}

}  // namespace ucm
