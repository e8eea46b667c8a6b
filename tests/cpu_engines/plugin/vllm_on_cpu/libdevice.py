"""Defines the CUDA libdevice functions that models' kernels call and Triton's interpreter lacks."""

import triton.language as tl
from triton.language.extra import libdevice


def install():
    # The interpreter replaces the functions of `tl` while a kernel runs. The lambdas therefore
    # look them up at each call.
    libdevice.exp = lambda x: tl.exp(x)
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    libdevice.log1p = lambda x: tl.log(1 + x)
    libdevice.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
    libdevice.add_rn = lambda a, b: a + b
    libdevice.mul_rn = lambda a, b: a * b
    libdevice.div_rn = lambda a, b: a / b
