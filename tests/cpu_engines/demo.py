"""`nox -s demo`: a real server answers a long prompt, restarts, and answers it from the store."""

import json
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.cpu_engines import server as vllm_server
from tests.cpu_engines import sglang_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_TOKENS = 32
PORTS = ["Lisbon", "Oslo", "Genoa", "Tallinn", "Cork", "Split", "Ghent"]
CARGOES = ["timber", "olives", "wool", "copper", "salt"]
PROMPT = "Here is a harbour's log.\n\n{}\n\nWhat is this log about? Answer in one sentence.".format(
    "\n".join(
        f"On day {day}, a ship from {PORTS[day % 7]} brought {day * 37 % 90 + 10} tons of "
        f"{CARGOES[day % 5]}."
        for day in range(1, 101)
    )
)


@dataclass
class Run:
    """What one server did with the long prompt."""

    first_token_s: float
    answer: str
    blocks: int  # The whole blocks in the prompt.
    loaded_blocks: int
    loaded_bytes: int


def say(text, end="\n"):
    print(text, end=end, flush=True)


def chat(server, prompt, max_tokens):
    """Return the number of prompt tokens, the seconds to the first token, and the answer's text."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
    body |= {"stream_options": {"include_usage": True}}
    started, first_token_s, pieces = time.perf_counter(), None, []
    with server.post("/v1/chat/completions", body | {"temperature": 0, "stream": True}) as stream:
        for line in stream:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if chunk["choices"] and (piece := chunk["choices"][0]["delta"].get("content")):
                    first_token_s = first_token_s or time.perf_counter() - started
                    pieces.append(piece)
    return chunk["usage"]["prompt_tokens"], first_token_s, "".join(pieces)


def vllm(model, settings, **options):
    flags = ("--block-size", BLOCK_TOKENS, "--max-model-len", 4096)
    return vllm_server.Server(model, vllm_server.connector(settings), *flags, **options)


def sglang(model, settings, **options):
    flags = (*sglang_server.backend(settings), "--context-length", 4096)
    return sglang_server.Server(model, *flags, block_tokens=BLOCK_TOKENS, **options)


ENGINES = {"vllm": ("vLLM", vllm), "sglang": ("SGLang", sglang)}


def serve_once(title, launch, model, directory):
    """Start a server, send it the long prompt, and stop it once the prompt's blocks are saved."""
    say(f"{title} ", end="")
    settings = {"storage_backends": str(directory / "store")}
    with launch(model, settings, directory=directory, on_wait=lambda: say(".", end="")) as server:
        # A server's first request is slow. Send one that is shorter than a block, so that neither
        # timing includes that cost and nothing is stored.
        server.post(
            "/v1/completions", {"prompt": "Hello", "max_tokens": 2, "temperature": 0}
        ).close()
        say("\n  Sending the prompt")
        tokens, first_token_s, answer = chat(server, PROMPT, 24)
        say(f"  Answer: {answer!r}")
        blocks, (loaded, size) = tokens // BLOCK_TOKENS, server.transferred("load")
        server.await_saved(blocks - loaded)
        return Run(first_token_s, answer, blocks, loaded, size)


def main(engine="vllm"):
    name, launch = ENGINES[engine]
    say(f"Fetching {MODEL}")
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory(prefix="ucm-demo-") as scratch:
        Path(scratch, "store").mkdir()
        cold = serve_once(f"Starting {name} with an empty store", launch, model, Path(scratch))
        warm = serve_once(f"Restarting {name}", launch, model, Path(scratch))

    speedup = cold.first_token_s / warm.first_token_s
    say(f"\nTime to first token, cold           {cold.first_token_s:.2f} s")
    say(f"Time to first token, after restart  {warm.first_token_s:.2f} s ({speedup:.1f}x lower)")
    say(f"Blocks hit                          {warm.loaded_blocks} of {warm.blocks}")
    say(f"Bytes loaded                        {warm.loaded_bytes:,}")
    say(f"Answers match                       {'yes' if cold.answer == warm.answer else 'NO'}")
    if not warm.loaded_bytes:
        sys.exit("Nothing was loaded from the store.")
    if cold.answer != warm.answer:
        sys.exit("The answers differ.")


if __name__ == "__main__":
    main(*sys.argv[1:])
