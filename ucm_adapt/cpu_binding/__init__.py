"""Splits a host's cores between ranks, and each rank's cores between its engine and its store.

`topology` reads the host, `gpus` says where each GPU's rank belongs, `plan` divides the cores, and
`process` binds the threads. The package imports no engine and no torch; patches/cpu_binding.py
calls it. docs/cpu-binding.md is the manual.
"""

from ucm_adapt.cpu_binding.plan import CannotBind, Claim, Plan, make_plan
from ucm_adapt.cpu_binding.process import bind, unbind
from ucm_adapt.cpu_binding.topology import Topology

__all__ = ["CannotBind", "Claim", "Plan", "Topology", "bind", "make_plan", "unbind"]
