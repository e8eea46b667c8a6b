"""`ucm-adapt bench`: measures the store on a user's mount, beside raw files. It needs no engine.

`mount` runs the measurement. `workload` describes the blocks and holds their memory, `raw` is the
baseline, and `report` presents the results.
"""
