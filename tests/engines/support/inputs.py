"""Harness requests that carry more than tokens, such as an image."""

from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from tests.engines.support.harness import BLOCK
from tests.engines.support.oracle import prompt

PROMPT = prompt(4 * BLOCK + 5)


def with_media_item(modality, identifier, offset=3):
    """Returns the request fields for an image or a video that takes four tokens from `offset`."""
    position = PlaceholderRange(offset=offset, length=4)
    return {"mm_features": [MultiModalFeatureSpec(None, modality, identifier, position)]}


def answer_with(engine, **fields):
    """Answers PROMPT with those request fields, and returns the `Job`."""
    job = engine.add(PROMPT, **fields)
    job.request.mm_features = []  # The tiny model has no encoder to run.
    engine.drain()
    return job
