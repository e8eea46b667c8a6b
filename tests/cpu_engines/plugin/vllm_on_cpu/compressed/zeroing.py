"""Clears new blocks, for which vLLM's kernel would take half a minute in Triton's interpreter."""

import ctypes
import itertools

_WORD = 4  # The kernel's strides and sizes count in these.


class ZeroBlocks:
    """Stands in for `_zero_kv_blocks_kernel`, which is launched as `kernel[grid](...)`."""

    def __getitem__(self, grid):
        return self._launch

    def _launch(self, addresses, strides, sizes, block_ids, **_):
        segments = zip(addresses.tolist(), strides.tolist(), sizes.tolist(), strict=True)
        for (address, stride, size), block_id in itertools.product(segments, block_ids.tolist()):
            ctypes.memset(address + block_id * stride * _WORD, 0, size * _WORD)


def install():
    from vllm.v1.worker import utils

    if "seg_block_strides_ptr" in getattr(utils._zero_kv_blocks_kernel, "arg_names", ()):
        utils._zero_kv_blocks_kernel = ZeroBlocks()
