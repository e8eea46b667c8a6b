"""The static check's contract covers every engine attribute that our code accesses."""

from tests.engines.support.contract_trace import (
    ENGINE,
    outside_the_contract,
    read_accesses,
    recording,
)
from tests.engines.support.harness import BLOCK
from tests.engines.support.oracle import prompt
from ucm_adapt.check import check_installed, findings_text


def test_every_engine_attribute_that_is_accessed_is_in_the_contract(start, tmp_path):
    tokens = prompt(6 * BLOCK + 5)
    with recording(tmp_path):
        start(prefix_caching=True, async_scheduling=True, chunk=23, ranks=2).answer(tokens, 3)
        engine = start(ranks=2)
        assert engine.answer(tokens, 3).cached_tokens == 6 * BLOCK
        aborted = engine.add(tokens)
        engine.step()
        engine.abort(aborted)
        engine.drain()

    report = check_installed(ENGINE)
    assert report.fits, findings_text(report)
    accessed = read_accesses(tmp_path)
    files = {access.path.rpartition("/vllm/")[2] for access in accessed}
    assert files >= {"scheduler/side.py", "worker/side.py"}
    assert outside_the_contract(accessed, report.uses) == []

    # The comparison notices a use that is missing from the contract.
    incomplete = [use for use in report.uses if not use.symbol.endswith(".request_id")]
    assert {access.name for access in outside_the_contract(accessed, incomplete)} == {"request_id"}
