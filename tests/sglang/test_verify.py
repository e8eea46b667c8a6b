"""`ucm-adapt verify` against an SGLang server that it cannot measure."""

import pytest

from tests.sglang.launching import serve
from ucm_adapt.cli import main

pytestmark = pytest.mark.full


def test_a_server_without_metrics_is_told_the_flag(model, tmp_path, capsys):
    (store := tmp_path / "store").mkdir()
    with serve(model, store) as server:
        assert main(["verify", server.url]) == 2
    assert "start SGLang with --enable-metrics" in capsys.readouterr().err
