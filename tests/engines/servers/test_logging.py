"""Text from a client cannot forge a line in a server's log."""

import json

import pytest

from tests.cpu_engines.server import Server, connector
from tests.engines.support.oracle import prompt

pytestmark = pytest.mark.full


def test_a_request_id_cannot_forge_a_line_under_a_root_handler(model, store, tmp_path):
    logging_config = {
        "version": 1,
        "formatters": {"plain": {"format": "%(name)s says %(message)s"}},
        "handlers": {"all": {"class": "logging.StreamHandler", "formatter": "plain"}},
        "root": {"handlers": ["all"], "level": "INFO"},
    }
    (path := tmp_path / "logging.json").write_text(json.dumps(logging_config))
    # A forked engine would inherit our own log handler, which was installed before logging.json was
    # read.
    env = {"VLLM_LOGGING_CONFIG_PATH": str(path), "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    config = connector({"storage_backends": str(store)})
    with Server(model, config, "--block-size", 32, directory=tmp_path, env=env) as server:
        body = {"prompt": prompt(40), "max_tokens": 1, "request_id": "a\nERROR forged\x1b[2J"}
        server.post("/v1/completions", body).close()
        (line,) = (line for line in server.log.split("\n") if "forged" in line)
    assert r"ucm_adapt says request_id: cmpl-a\nERROR forged\x1b[2J" in line
    assert "hit external: 0" in line
