"""Carries a request's `kv_transfer_params` from the HTTP server to the scheduler.

A client uses that field to opt out of loading or saving. SGLang has no such field, and drops it as
it parses a request. So `read_body` remembers the field in the HTTP server, `attach` puts it into
the `custom_params` of the sampling parameters, and `allowed` reads it there in the scheduler. Of
all that SGLang passes on, only `custom_params` exists for every kind of request, embeddings too.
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
_BYPASS = Params(load=False, save=False)

# Each HTTP request runs in a context of its own, which all the prompts of its batch share.
_current_params: ContextVar[Params] = ContextVar(FIELD, default=NO_PARAMS)
_warn = ThrottledWarning()


def read_body(body: object) -> None:
    """Remembers what the JSON body of the current HTTP request, on any route, asks of us."""
    _current_params.set(_read(body.get(FIELD)) if isinstance(body, dict) else NO_PARAMS)


def attach(sampling: SamplingParams) -> None:
    """Adds the current HTTP request's parameters to the sampling parameters of one of its prompts.

    Only the four parsed values are added, so a client cannot send the scheduler a large object.
    """
    if (params := _current_params.get()) != NO_PARAMS:
        parsed = {
            LOAD: params.load,
            SAVE: params.save,
            "max_load_tokens": params.max_loaded_tokens,
            "max_offload_tokens": params.max_saved_tokens,
        }
        sampling.custom_params = {**_custom_params(sampling), FIELD: parsed}


def allowed(request: Req) -> tuple[bool, bool]:
    """Returns whether the request may load, and whether it may be saved.

    SGLang loads or saves all of a request or none of it. So a limit that the request could exceed,
    such as `max_load_tokens: 100` for a prompt of 150 tokens, forbids the load or save altogether.
    """
    sampling: SamplingParams = request.sampling_params
    params = _read(_custom_params(sampling).get(FIELD))
    prompt_tokens = len(request.origin_input_ids)
    return (
        params.load and prompt_tokens <= params.max_loaded_tokens,
        params.save and prompt_tokens + (sampling.max_new_tokens or 0) <= params.max_saved_tokens,
    )


def _custom_params(sampling: SamplingParams) -> dict[str, object]:
    """Older releases accept any JSON value as `custom_params`, and ignore all but an object."""
    return sampling.custom_params if isinstance(sampling.custom_params, dict) else {}


def _read(given: object) -> Params:
    # SGLang has not validated the field, and a batch may bring a list with an item per prompt.
    if given is not None and not isinstance(given, dict):
        _warn(f"{FIELD} must be one object, even for a batch, so the request bypasses the store")
        return _BYPASS
    params = read_params(given, _warn)
    if params.last_block is not None:
        _warn(f"{LAST_BLOCK} in {FIELD} has no effect: SGLang has its own disaggregation")
    return params._replace(do_remote_decode=False, last_block=None)
