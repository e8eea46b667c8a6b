"""Torch stand-ins for the kernels that only one family of models calls.

Each module has a function `register`, which every vLLM process calls as it loads the platform. So a
module imports nothing of vLLM's at its top, and `register` only asks wrapt for post-import hooks.
"""

import functools
import importlib
import pkgutil


@functools.cache  # vLLM calls a platform's entry point more than once.
def register():
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name).register()
