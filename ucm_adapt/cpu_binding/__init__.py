"""Splits a host's cores between ranks, and a rank's between its engine and its store.

Imports no engine and no torch. docs/cpu-binding.md is its manual.
"""

from ucm_adapt.cpu_binding.plan import CannotBind, Claim, Plan, make_plan
from ucm_adapt.cpu_binding.process import bind, unbind
from ucm_adapt.cpu_binding.topology import Topology

__all__ = ["CannotBind", "Claim", "Plan", "Topology", "bind", "make_plan", "unbind"]
