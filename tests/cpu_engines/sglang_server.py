"""Starts and queries a real SGLang server."""

import importlib.util
import json
import re
import secrets
import sys
import time
import urllib.error
from pathlib import Path

from tests.cpu_engines.serving import Serving
from tests.cpu_engines.sglang_forks import Fork

_LAUNCHER = (sys.executable, "-m", "sglang.launch_server")
_ADMIN_KEY = secrets.token_hex(16)
_ON_A_CPU = (
    *("--device", "cpu", "--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
    *(
        "--grammar-backend",
        "none",
        "--disable-overlap-schedule",
    ),
    *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"),
    *("--dtype", "float32", "--max-total-tokens", 4096, "--max-running-requests", 4),
    *("--max-mamba-cache-size", 32),
    *("--skip-server-warmup", "--admin-api-key", _ADMIN_KEY),
)
_VARIABLES = {
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    "SGLANG_HOST_IP": "127.0.0.1",  # SGLang would look for an address that other hosts can reach
    "TORCH_COMPILE_DISABLE": "1",  # with several ranks, the first request would compile for seconds
    # Every release compiles its page hash under the same name, so each needs its own directory.
    "TORCH_EXTENSIONS_DIR": str(Path(sys.prefix, "torch_extensions")),
}


def backend(settings, name="ucm"):
    """The launch flags that select a HiCache storage backend with these settings."""
    extra = ("--hicache-storage-backend-extra-config", json.dumps(settings, default=str))
    return ("--hicache-storage-backend", name, *extra)


def _model_files():
    return Path(importlib.util.find_spec("sglang").origin).parent.glob("srt/models/*")


def has_model(name):
    """Whether the installed release registers a model class of that name."""
    entry = re.compile(rf"^EntryClass = .*\b{name}\b", re.MULTILINE)
    return any(file.is_file() and entry.search(file.read_text()) for file in _model_files())


def models_but(*architectures):
    """The names of SGLang's model modules, except those that have these architectures.

    SGLang imports all its hundreds of models unless they are disabled, which takes half of a start.
    """
    classes = re.compile(rf"class ({'|'.join(architectures)})\(")
    return ",".join(
        file.stem
        for file in _model_files()
        if file.is_dir() or not classes.search(file.read_text())
    )


class Server(Serving):
    """An SGLang server on a CPU, whose page size is `block_tokens`.

    A `forked` server starts in a few seconds. It ignores what Python and SGLang read from `env` as
    they are imported, such as PYTHONPATH, and all such servers have the same hash seed.
    """

    def __init__(self, model, *flags, directory, block_tokens, env=(), on_wait=None, forked=False):
        self.block_tokens = block_tokens
        self._is_forked = forked
        command = [*_LAUNCHER, "--model-path", model]
        command += [*_ON_A_CPU, "--page-size", block_tokens, *flags]
        architectures = json.loads(Path(model, "config.json").read_text())["architectures"]
        env = {**_VARIABLES, "SGLANG_DISABLED_MODEL_ARCHS": models_but(*architectures), **dict(env)}
        super().__init__(command, directory, env, on_wait)

    def _start(self, command):
        if not self._is_forked:
            return super()._start(command)
        no_models = ",".join(file.stem for file in _model_files() if file.is_file())
        shared = _VARIABLES | {"SGLANG_DISABLED_MODEL_ARCHS": no_models}
        return Fork(command[len(_LAUNCHER) :], self._directory, self._env, self._log, shared)

    def __exit__(self, kind, *_):
        """Kill the server at once. SGLang's own shutdown takes seconds, and ends in SIGKILL too."""
        if kind is not None:
            print(self.log[-8000:], file=sys.stderr)
        self.kill()

    def ask(self, prompt, count, **fields):
        """Return the greedy tokens, their log-probabilities, and how many tokens hit the store."""
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        with self.post("/generate", body | fields) as stream:
            found = json.load(stream)["meta_info"]
        logprobs, tokens, _ = zip(*found["output_token_logprobs"], strict=True)
        return list(tokens), list(logprobs), stored_tokens(found)

    def command(self, route, method="POST", **body):
        """Call one of SGLang's admin routes."""
        self.post(route, body, {"Authorization": f"Bearer {_ADMIN_KEY}"}, method).close()

    def flush(self):
        """Empty SGLang's own caches. SGLang refuses while it has work in progress, so retry."""
        deadline = time.monotonic() + 60
        while True:
            try:
                return self.command("/flush_cache")
            except urllib.error.HTTPError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)


def stored_tokens(meta_info):
    return (meta_info.get("cached_tokens_details") or {}).get("storage") or 0
