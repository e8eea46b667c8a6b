"""KV types that keep their scales in the page: nvfp4, and a scale for each token and head."""

from unittest import mock

import pytest
import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from tests.block_files import block_files, forge_zeroed_bytes
from tests.cpu_engines.models import SIZES, prompt
from tests.engines.support.gpu_backends import backend
from tests.engines.support.harness import BLOCK
from tests.engines.support.llm import running_llm
from tests.engines.support.restarts import check_restart

pytestmark = pytest.mark.usefixtures("patched")

HEAD = SIZES["head_dim"]
PROMPT = prompt(2 * BLOCK + 5)
TYPES = [
    pytest.param("nvfp4", "NVFP4"),
    *(
        pytest.param(f"{each}_per_token_head", "PER_TOKEN", marks=pytest.mark.full)
        for each in ("int8", "fp8", "int4")
    ),
]
REAL_KERNELS = pytest.param("int8_per_token_head", "TRITON_ATTN")


def is_scale(dtype, offset, page_bytes):
    """Whether a page has a scale at that offset."""
    if dtype == "nvfp4":  # Scales are the last ninth of the keys' half, and of the values'.
        return offset % (page_bytes // 2) >= page_bytes // 2 * 8 // 9
    data = HEAD // 2 if dtype.startswith("int4") else HEAD
    return offset % (data + 4) >= data  # A float32 follows each key and each value.


@pytest.mark.parametrize(("dtype", "kernels"), TYPES)
def test_a_restart_restores_the_quantised_pages(model, store, dtype, kernels):
    with backend(kernels):
        check_restart(model, store, hit_tokens=2 * BLOCK, kv_cache_dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "kernels"),
    [*(pytest.param(*each.values, marks=pytest.mark.full) for each in TYPES), REAL_KERNELS],
)
def test_the_scales_come_from_the_store(model, store, dtype, kernels):
    def answer(expected_hits):
        with backend(kernels), running_llm(model, store, kv_cache_dtype=dtype) as engine:
            answer, hits = engine.ask(PROMPT, 1)
        assert hits == expected_hits
        return answer

    computed = answer(0)
    assert answer(2).matches(computed)
    for path in block_files(store):
        forge_zeroed_bytes(path, lambda _, offset, size: is_scale(dtype, offset, size))
    assert not answer(2).matches(computed)


def test_types_with_equal_tensors_share_nothing(start):
    for cached_tokens in (0, 2 * BLOCK):
        for dtype in ("auto", "nvfp4", "nvfp4_4over6", "int8_per_token_head", "fp8_per_token_head"):
            engine = start(changes={"cache_config.cache_dtype": dtype})
            assert engine.answer(PROMPT).cached_tokens == cached_tokens


@pytest.mark.parametrize(("dtype", "is_shared"), [("fp8", True), ("nvfp4", False)])
def test_generations_of_gpu_share_only_pages_without_scales(start, dtype, is_shared):
    def cached_tokens(*capability):
        found = DeviceCapability(*capability)
        with mock.patch.object(type(current_platform), "get_device_capability", lambda *_: found):
            engine = start(changes={"cache_config.cache_dtype": dtype})
        return engine.answer(PROMPT).cached_tokens

    assert [cached_tokens(10, 0), cached_tokens(10, 3)] == [0, 2 * BLOCK]
    assert cached_tokens(12, 0) == (2 * BLOCK if is_shared else 0)


@pytest.mark.parametrize(("dtype", "is_shared"), [("auto", True), ("fp8", False)])
def test_a_gpu_with_an_8_bit_float_of_its_own_shares_no_fp8_pages(start, dtype, is_shared):
    changes = {"cache_config.cache_dtype": dtype}
    start(changes=changes).answer(PROMPT)
    with mock.patch.object(type(current_platform), "fp8_dtype", lambda *_: torch.float8_e4m3fnuz):
        mi300 = start(changes=changes)
    assert mi300.answer(PROMPT).cached_tokens == (2 * BLOCK if is_shared else 0)
