"""The parallel launches that the installed release can cache."""

from typing import NamedTuple

import pytest
from sglang.srt.environ import envs

from tests.sglang.launching import serve
from ucm_adapt.compat.matrix import flag


class Parallel(NamedTuple):
    kind: str
    flags: tuple
    ranks: int  # --tp-size
    shards: set

    def serve(self, model, store, *flags, **settings):
        options = {"ranks": self.ranks, "env": _WITH_STRATEGIES}
        return serve(model, store, *self.flags, *flags, **options, **settings)


# Where a release has two kinds of prefill context parallelism, this chooses the one that it kept.
_CHOICE = "SGLANG_ENABLE_CP_V2"
_WITH_STRATEGIES = {_CHOICE: "1"} if hasattr(envs, _CHOICE) else {}
STAGES = ("--pp-size", 2)
PREFILL_CONTEXT = ("--attn-cp-size", 2, "--enable-prefill-cp", "--cp-strategy", "zigzag")
# A page then has 128 tokens, as in the other launches, of which each rank holds 64.
DECODE_CONTEXT = ("--dcp-size", 2, "--page-size", 64)

LAUNCHES = {
    "prefill context": Parallel("experts", PREFILL_CONTEXT, 2, {0}),
    "prefill context and latents": Parallel("mla", PREFILL_CONTEXT, 2, {0}),
    "prefill context and heads": Parallel("experts", PREFILL_CONTEXT, 4, {0, 1}),
}
if flag("sglang", "stages_agree_on_hits"):
    LAUNCHES |= {
        "stages": Parallel("dense", STAGES, 1, {0, 1}),
        "stages and latents": Parallel("mla", STAGES, 2, {0, 2}),
        "stages and prefill context": Parallel("experts", STAGES + PREFILL_CONTEXT, 2, {0, 1}),
    }
if flag("sglang", "stores_decode_context"):
    LAUNCHES |= {
        "decode context": Parallel("mla", DECODE_CONTEXT, 2, {0, 1}),
        "decode context twice": Parallel("mla", DECODE_CONTEXT, 4, {0, 1}),
        "stages and decode context": Parallel("mla", STAGES + DECODE_CONTEXT, 2, {0, 1, 2, 3}),
    }


def cases(*names, quick=()):
    """The launches of these names that this release has, or all. Only `quick` ones run in CI."""
    return [
        pytest.param(launch, id=name, marks=() if name in quick else pytest.mark.full)
        for name, launch in LAUNCHES.items()
        if name in names or not names
    ]
