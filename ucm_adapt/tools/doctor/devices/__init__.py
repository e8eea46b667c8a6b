"""Diagnostics of the accelerators, pinned host memory and the copy paths between the two.

`inventory`, `pinning` and `copy_paths` run in the doctor's own process, and turn results into
findings. `in_child` and `copy_checks` import torch and touch the device, so they run only in child
processes.
"""
