"""Gives fp8 KV the pools that it has on a GPU. On a CPU, SGLang would insist on Intel's AMX."""

import wrapt


class _Platform(wrapt.ObjectProxy):
    def is_cpu(self):
        return False


def lend_to(configurator):
    """The module `configurator` asks whether it runs on a CPU only for that rule."""
    configurator.current_platform = _Platform(configurator.current_platform)
