"""The benchmarks' peer runs on the newest vLLM, whose internals we adapt to a CPU for it."""

from benchmarks.engine import servers
from benchmarks.model import BLOCK_TOKENS
from tests.cpu_engines.models import prompt


def test_vllms_offloading_connector_hits_from_its_files(model, tmp_path):
    tokens = 4 * BLOCK_TOKENS
    prompts = [prompt(tokens + 1, seed) for seed in range(servers.HIT_PROMPTS)]
    with servers.Launcher(model, tmp_path, tokens, tokens).start(servers.OFFLOADING) as peer:
        for each in prompts:
            peer.miss(each)
        peer.hit(prompts[0])  # This raises unless all but the last token were cached.
    assert any(path.is_file() for path in (tmp_path / servers.OFFLOADING).rglob("*"))
