"""`ucm-adapt doctor`: whether a server would work on this machine. docs/doctor.md is its manual.

Whatever can hang or crash, which is a mount, a driver or an engine, is touched only by a child
process. So the doctor's own process never imports torch.
"""
