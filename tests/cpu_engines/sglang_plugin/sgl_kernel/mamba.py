"""The same stand-ins, for the kernels that SGLang imports from `sgl_kernel.mamba`."""

from sgl_kernel import __getattr__ as __getattr__
