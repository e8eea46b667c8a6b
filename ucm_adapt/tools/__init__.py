"""The code behind the `ucm-adapt` commands that operators run. No engine process imports it.

`bench`, `replay`, `store`, `verify` and `doctor` are each one command, whose flags are declared in
`ucm_adapt.cli`. `doctor` builds on the others. `launch_settings` finds our settings for `config`
and `doctor`, and `output` has the progress bars, plots and units that the commands share.
"""
