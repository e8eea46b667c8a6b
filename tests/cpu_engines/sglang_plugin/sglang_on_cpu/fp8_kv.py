"""Gives fp8 KV the types and pools that it has on a GPU. A CPU would need Intel's AMX."""

import wrapt


class _Platform(wrapt.ObjectProxy):
    def is_cpu(self):
        return False


def lend_to(configurator):
    """The module `configurator`, and the one that parses the type, ask for a CPU only for that."""
    _hide_the_cpu(configurator)
    wrapt.register_post_import_hook(_hide_the_cpu, "sglang.srt.mem_cache.kv_cache_dtype")


def _hide_the_cpu(module):
    from sglang.srt.platforms import current_platform

    module.current_platform = _Platform(current_platform)
