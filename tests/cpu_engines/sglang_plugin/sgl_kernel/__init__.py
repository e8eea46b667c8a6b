"""Stands in for SGLang's compiled kernels. Any name can be imported, but calling it raises."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU, and has no stand-in")

    return kernel
