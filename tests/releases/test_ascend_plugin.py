"""vllm-ascend on its own vLLM release, where it replaces much of the engine and works."""

import re

from tests.releases.published import ENGINES, fetched
from ucm_adapt.check import subjects, targets
from ucm_adapt.check.checker import Checker
from ucm_adapt.check.findings import Severity

# Each was read against both sources. They are in optional parts that were not kept up.
BROKEN = {
    "core/scheduler_dynamic_batch.py": {"create_empty_block_list", "_try_schedule_encoder_inputs"},
    "kv_offload/cpu_npu.py": {"CPULoadStoreSpec", "GPULoadStoreSpec"},
    "kv_offload/npu.py": {
        "CPULoadStoreSpec",
        "GPULoadStoreSpec",
        "LoadStoreSpec",
        "OffloadingManager",
        "OffloadingSpec",
        "__init__",
    },
    "ops/fused_moe/fused_moe_0_23_0.py": {"update_expert_map"},
    "worker/block_table.py": {"fill_"},
    "worker/model_runner_v1.py": {"multimodal_cpu_fields"},
    "worker/v2/aclgraph_utils.py": {"__init__", "capture"},
    "worker/v2/attn_utils.py": {"kv_cache_config"},
    "worker/v2/model_runner.py": {"postprocess"},
}


def test_only_the_true_breaks_are_reported():
    plugin = subjects.plugin(targets.open_plugin("vllm-ascend==0.23.0"), "vllm")
    report = Checker(ENGINES["vllm"], fetched("vllm", "0.23.0"), plugin).report(hints=False)
    broken = {}
    for finding in report.findings:
        if finding.severity is Severity.BROKEN:
            names = broken.setdefault(finding.path.removeprefix("vllm_ascend/"), set())
            names.add(re.split("[.:]", finding.symbol)[-1])
    assert broken == BROKEN
    assert sum(finding.severity is Severity.UNDECIDED for finding in report.findings) <= 3
