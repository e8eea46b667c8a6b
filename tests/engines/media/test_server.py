"""A video file that is sent to a real server's chat API hits on the next server."""

import base64
import json
from pathlib import Path

import cv2
import pytest
import vllm

from tests.cpu_engines.media import clip
from tests.cpu_engines.server import Server
from tests.engines.support.harness import BLOCK, ucm
from tests.engines.support.media_prompts import QWEN_VIDEO

pytestmark = pytest.mark.full

# Two blocks come before the video.
TEMPLATE = 2 * BLOCK * "<|audio_end|>" + QWEN_VIDEO + BLOCK * "<|audio_end|>"
FLAGS = ["--block-size", BLOCK, "--no-enable-prefix-caching", "--skip-mm-profiling"]
FLAGS += ["--chat-template", f"{{{{ '{TEMPLATE}' }}}}"]
_PARSERS = Path(vllm.__file__).parent.glob("entrypoints/**/cli_args.py")
if any("trust_request_mm_kwargs" in file.read_text() for file in _PARSERS):
    FLAGS.append("--trust-request-mm-kwargs")


def video_url(file):
    frames, _ = clip(0, frames=16, side=48)
    writer = cv2.VideoWriter(str(file), cv2.VideoWriter_fourcc(*"mp4v"), 4, frames.shape[1:3])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return f"data:video/mp4;base64,{base64.b64encode(file.read_bytes()).decode()}"


def chat(server, url, **decoding):
    """Returns the answer's log-probabilities, and the blocks of the prompt and of its hit."""
    content = [{"type": "video_url", "video_url": {"url": url}}]
    # Older releases fail to choose a loader for a checkpoint whose processors are in one file.
    decoding["video_backend"] = "opencv"
    body = {"messages": [{"role": "user", "content": content}], "logprobs": True}
    body |= {"max_tokens": 1, "temperature": 0, "media_io_kwargs": {"video": decoding}}
    with server.post("/v1/chat/completions", body) as stream:
        response = json.load(stream)
    (token,) = response["choices"][0]["logprobs"]["content"]
    hits = server.hits(response["id"])
    return token["logprob"], hits.total, hits.external


def test_a_video_hits_after_a_restart_unless_other_frames_are_sampled(model_of, store, tmp_path):
    model, url = model_of("qwen2.5-vl"), video_url(tmp_path / "clip.mp4")
    with Server(model, ucm(store), *FLAGS, directory=tmp_path) as cold:
        uncached, blocks, hits = chat(cold, url, num_frames=4)
        assert hits == 0
        cold.await_saved(blocks)
    with Server(model, ucm(store), *FLAGS, directory=tmp_path) as restarted:
        assert chat(restarted, url, num_frames=4) == (
            pytest.approx(uncached, abs=1e-4),
            blocks,
            blocks,
        )
        assert chat(restarted, url, num_frames=8)[2] == 2
