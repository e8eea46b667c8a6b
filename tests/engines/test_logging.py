"""What a client's text can do to a server's log."""

import json

import pytest

from tests.engines.oracle import prompt
from tests.engines.test_deployments import serve

pytestmark = pytest.mark.full


def test_a_request_id_cannot_forge_a_line_under_a_root_handler(model, store, tmp_path):
    logging_config = {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"plain": {"format": "%(name)s says %(message)s"}},
        "handlers": {"all": {"class": "logging.StreamHandler", "formatter": "plain"}},
        "root": {"handlers": ["all"], "level": "INFO"},
    }
    (path := tmp_path / "logging.json").write_text(json.dumps(logging_config))
    with serve(model, store, VLLM_LOGGING_CONFIG_PATH=str(path)) as server:
        body = {"prompt": prompt(40), "max_tokens": 1, "request_id": "a\nERROR forged\x1b[2J"}
        server.post("/v1/completions", body).close()
        (line,) = (line for line in server.log.split("\n") if "forged" in line)
    assert r"ucm_adapt says request_id: cmpl-a\nERROR forged\x1b[2J" in line
    assert "hit external: 0" in line
