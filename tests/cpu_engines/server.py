"""Starts and queries a real `vllm serve`."""

import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

from tests.cpu_engines.serving import START_TIMEOUT_S as START_TIMEOUT_S
from tests.cpu_engines.serving import Serving
from tests.cpu_engines.serving import StartError as StartError

UPSTREAM_MODULE = "ucm.integration.vllm.ucm_connector"


class Hits(NamedTuple):
    """The numbers of blocks in a request's log line: in all, hit locally, and hit in the store."""

    total: int
    hbm: int
    external: int


def connector(extra_config, module_path=None):
    """A value for `--kv-transfer-config`."""
    config = {
        "kv_connector": "UCMConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra_config,
    }
    return config | ({"kv_connector_module_path": module_path} if module_path else {})


class Server(Serving):
    """A vLLM server. If `kv_transfer_config` is None, it runs without any connector."""

    def __init__(self, model, kv_transfer_config, *flags, directory, env=(), on_wait=None):
        command = [Path(sys.executable).with_name("vllm"), "serve", model, "--enforce-eager"]
        command += ["--dtype", "float32", *flags]
        if kv_transfer_config is not None:
            command += ["--kv-transfer-config", json.dumps(kv_transfer_config)]
        super().__init__(command, directory, env, on_wait)

    def hits(self, response_id):
        numbers = r"\S*, total_blocks_num: (\d+), hit hbm: (\d+), hit external: (\d+)"
        lines = re.findall(f"request_id: {re.escape(response_id)}{numbers}", self.log)
        # Under MultiConnector each child logs a line, and this takes the last child's.
        return Hits(*map(int, lines[-1]))

    def ask(self, prompt, count, **fields):
        """Return the greedy tokens, their log-probabilities, and how many tokens hit the store."""
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 0, "return_token_ids": True, **fields}
        with self.post("/v1/completions", body) as stream:
            response = json.load(stream)
        (choice,) = response["choices"]
        external = self.hits(response["id"]).external * self.block_tokens
        return choice["token_ids"], choice["logprobs"]["token_logprobs"], external

    @property
    def block_tokens(self):
        return int(re.search(r"--block[-_]size (\d+)", " ".join(map(str, self._command)))[1])
