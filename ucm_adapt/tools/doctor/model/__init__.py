"""`ucm-adapt doctor --model`: says whether a launch would be cached. See docs/doctor.md.

There is no list of models or flags here. `judge` starts a child process, whose `attempt` takes the
engine's own start as far as the KV cache, on GPUs that `simulation` pretends. Our adapter refuses
there what it would refuse in a server. `engines` has what differs between the engines.
"""
