"""Carries a request's `kv_transfer_params` from the HTTP server to the scheduler.

SGLang has no such field, and drops it as it parses a request. Of what it does pass on, only the
`custom_params` of the sampling parameters are there for every kind of request, embeddings too.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from ucm_adapt.log import ThrottledWarning
from ucm_adapt.params import LAST_BLOCK, LOAD, NO_PARAMS, SAVE, Params, read_params

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

FIELD = "kv_transfer_params"
_NEITHER = Params(load=False, save=False)

# Each HTTP request has a context of its own, which all the prompts that it gives rise to share.
_asked: ContextVar[Params] = ContextVar(FIELD, default=NO_PARAMS)
_warn = ThrottledWarning()


def note(body: object) -> None:
    """Remember what the body of an HTTP request, on any route, asks of us."""
    _asked.set(_read(body.get(FIELD)) if isinstance(body, dict) else NO_PARAMS)


def attach(sampling: SamplingParams) -> None:
    """Only what we have made of the field travels, so its size is not the client's to choose."""
    if (asked := _asked.get()) != NO_PARAMS:
        ours = {
            LOAD: asked.load,
            SAVE: asked.save,
            "max_load_tokens": asked.max_loaded_tokens,
            "max_offload_tokens": asked.max_saved_tokens,
        }
        sampling.custom_params = {**_custom(sampling), FIELD: ours}


def allowed(request: Req) -> tuple[bool, bool]:
    """Whether it may load, and be saved. SGLang does either for all of a request or none of it."""
    sampling: SamplingParams = request.sampling_params
    asked = _read(_custom(sampling).get(FIELD))
    prompt = len(request.origin_input_ids)
    return (
        asked.load and prompt <= asked.max_loaded_tokens,
        asked.save and prompt + (sampling.max_new_tokens or 0) <= asked.max_saved_tokens,
    )


def _custom(sampling: SamplingParams) -> dict[str, object]:
    """Older releases let a client put any value there, and pass over all but an object."""
    return sampling.custom_params if isinstance(sampling.custom_params, dict) else {}


def _read(given: object) -> Params:
    # Nothing has checked its type, and a batch may well bring a list with one for each prompt.
    if given is not None and not isinstance(given, dict):
        _warn(f"{FIELD} must be one object, even for a batch, so the request bypasses the store")
        return _NEITHER
    asked = read_params(given, _warn)
    if asked.last_block is not None:
        _warn(f"{LAST_BLOCK} in {FIELD} has no effect: SGLang has its own disaggregation")
    return asked._replace(do_remote_decode=False, last_block=None)
