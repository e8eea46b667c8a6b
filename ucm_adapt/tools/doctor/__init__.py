"""`ucm-adapt doctor`: says whether a server would work on this machine. See docs/doctor.md.

`diagnostics` runs the topics in order. Each topic is a module of `software`, `devices`, `storage`
or `trial`, whose `diagnose` function yields `findings`, and `render` prints those.

A mount, a driver or an engine can hang or crash the process that touches it. So they are touched
only through `child`, in child processes with deadlines, and the doctor's own process never imports
torch.
"""
