"""Checks small plugins that use the idioms of real ones against a published release."""

import pytest

from tests.releases.published import ENGINES, fetched
from ucm_adapt.check import projects
from ucm_adapt.check.checker import Checker
from ucm_adapt.check.source import targets

HEAD = """
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionLayer
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request
def f(step: SchedulerOutput, manager: KVCacheManager, request: Request, layer: AttentionLayer):
"""
OLD_IMPORT = "def g(): from vllm.v1.utils import bind_kv_cache"


@pytest.fixture(scope="module")
def release():
    return fetched("vllm", ENGINES["vllm"].tested[-1])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("for r in step.scheduled_cached_reqs: pass", ["broken"]),
        ("a, b, c, d, e, f = manager.get_computed_blocks(request)", ["broken"]),
        ("step.finished_req_ids[0]", ["broken"]),
        ("if getattr(request, 'mm_hashes', None): request.mm_positions", ["note"]),
        ("request.mm_positions", ["broken"]),
        (f"@version_range('<0.9.0')\n {OLD_IMPORT}", ["note"]),
        (f"@version_range('>=0.9.0')\n {OLD_IMPORT}", ["broken"]),
        ("init_logger(__name__).handlers", []),
        ("layer.layer_name", ["note"]),
    ],
)
def test_verdict_on_an_idiom(release, tmp_path, body, expected):
    (tmp_path / "addon.py").write_text(f"{HEAD} {body}")
    plugin = projects.plugin(targets.open_plugin(str(tmp_path)), "vllm")
    findings = Checker(ENGINES["vllm"], release, plugin).report().findings
    assert [finding.severity.value for finding in findings] == expected
    assert not any("RequestTracker" in hint for finding in findings for hint in finding.moved_to)
