"""`ucm-adapt doctor --trial`: a real server saves prompts, restarts, and has to reuse them.

`restart` runs the trial. `tiny_models` writes the checkpoints that it serves, `launches` builds
each engine's command line, and `server` starts and stops the process.
"""
