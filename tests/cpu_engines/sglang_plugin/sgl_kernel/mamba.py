"""SGLang imports these from a module of their own."""

from sgl_kernel import __getattr__ as __getattr__
