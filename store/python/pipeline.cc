// Turns the settings of a Python StoreConfig into a pipeline of stages. A new stage, or a new
// setting that a stage reads, is wired up here.
#include "bindings.h"
#include "conversions.h"
#include "ucm/cache_stage.h"
#include "ucm/mooncake_stage.h"
#include "ucm/posix_stage.h"

namespace nb = nanobind;

namespace ucm {
namespace {

bool Flag(nb::handle settings, const char* key) { return nb::cast<bool>(settings.attr(key)); }
size_t Count(nb::handle settings, const char* key) { return nb::cast<size_t>(settings.attr(key)); }
double Number(nb::handle settings, const char* key) { return nb::cast<double>(settings.attr(key)); }

HealthOptions ToHealthOptions(nb::handle settings) {
  return {
      .probe_interval =
          Seconds(Flag(settings, "enabled") * Number(settings, "health_check_interval_s")),
      .probe_timeout = Seconds(Number(settings, "health_check_timeout_s")),
      .probe_failures = Count(settings, "failure_threshold"),
      .probe_window = Count(settings, "health_window_size"),
      .passive_failures =
          Flag(settings, "passive_enabled") * Count(settings, "passive_failure_threshold"),
      .passive_window = Seconds(Number(settings, "passive_window_s")),
      .initial_cooldown = Seconds(Number(settings, "initial_cooldown_s")),
      .max_cooldown = Seconds(Number(settings, "max_cooldown_s")),
      .backoff = Number(settings, "backoff_factor"),
      .stable_after = Seconds(Number(settings, "stable_reset_after_s")),
  };
}

}  // namespace

std::unique_ptr<Stage> NewPipeline(nb::handle config, const std::vector<nb::bytes>& roots,
                                   size_t cache_bytes, FaultsHandle* faults, AgentsHandle* mooncake,
                                   PolicyStateHandle* policy_state) {
  const size_t threads = Count(config, "posix_data_trans_concurrency");
  const size_t queued = Count(config, "max_queued_blocks");
  const size_t buffer_bytes = Count(config, "io_buffer_mb") << 20;
  const auto max_age = std::chrono::ceil<Clock::duration>(
      std::chrono::duration<double, std::ratio<3600>>(Number(config, "max_age_hours")));
  const HealthOptions health = ToHealthOptions(config.attr("store_health"));

  // The pipeline is built from its last stage to its first, since each stage owns the next.
  std::unique_ptr<Stage> stage;
  if (!roots.empty()) {
    PosixOptions options{
        .roots = ToStrings(roots),
        .direct_io = Flag(config, "io_direct"),
        .transfer_threads = threads,
        .lookup_threads = Count(config, "posix_lookup_concurrency"),
        .max_queued_blocks = queued,
        .buffer_bytes = buffer_bytes,
        .health = health,
        .capacity_bytes = Count(config, "capacity_bytes"),
        .compress = Flag(config, "compresses"),
        .max_age = max_age,
        .sweeps = Flag(config, "sweeps"),
    };
    stage = NewPosixStage(options, faults ? faults->files : LocalFileSystem());
  }
  if (mooncake) {
    stage = NewMooncakeStage({threads, queued, buffer_bytes, health}, mooncake->agents,
                             std::move(stage));
  }
  if (!Flag(config, "has_memory_tier")) return stage;
  return NewCacheStage(
      {cache_bytes, Count(config, "cache_stream_number"), threads, queued, max_age},
      std::move(stage), policy_state ? NewLearnedPolicy(policy_state->state) : NewLruPolicy());
}

}  // namespace ucm
