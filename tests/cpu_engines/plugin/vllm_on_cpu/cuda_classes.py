"""Makes a model's package export its classes for CUDA, although the platform is a CPU."""

import pkgutil


def export(package, classes):
    """`classes` maps each exported name to "module:Class", within the package's `nvidia` folder.

    They are imported on demand, since other models may import the package only for its kernels.
    """

    def cuda_class(name):
        if name not in classes:
            raise AttributeError(name)
        return pkgutil.resolve_name(f"{package.__name__}.nvidia.{classes[name]}")

    for name in classes:
        vars(package).pop(name, None)
    package.__getattr__ = cuda_class
