"""The contract that `check` derives from our sources holds all that our code really touches."""

from tests.engines.support.contract_trace import ENGINE, outside_the_contract, recording, touches
from tests.engines.support.harness import BLOCK
from tests.engines.support.oracle import prompt
from ucm_adapt.check import check_installed, findings_text


def test_every_engine_attribute_that_is_touched_is_in_the_contract(start, tmp_path):
    tokens = prompt(6 * BLOCK + 5)
    with recording(tmp_path):
        start(prefix_caching=True, async_scheduling=True, chunk=23, ranks=2).answer(tokens, 3)
        engine = start(ranks=2)
        assert engine.answer(tokens, 3).given == 6 * BLOCK
        aborted = engine.add(tokens)
        engine.step()
        engine.abort(aborted)
        engine.drain()

    report = check_installed(ENGINE)
    assert report.fits, findings_text(report)
    touched = touches(tmp_path)
    files = {touch.path.rpartition("/vllm/")[2] for touch in touched}
    assert files >= {"scheduler/side.py", "worker/side.py"}
    assert outside_the_contract(touched, report.uses) == []

    # The comparison notices a hole.
    holed = [use for use in report.uses if not use.symbol.endswith(".request_id")]
    assert {touch.name for touch in outside_the_contract(touched, holed)} == {"request_id"}
