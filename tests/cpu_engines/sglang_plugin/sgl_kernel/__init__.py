"""Stands in for SGLang's compiled kernels: each can be imported, and none can be called."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU, and has no stand-in")

    return kernel
