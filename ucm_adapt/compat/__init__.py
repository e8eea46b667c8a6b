"""Decides which patches an engine's release needs, and applies them.

`matrix` reads compat_matrix.toml, `patch` defines a patch, `registry` groups patches into modules,
and `activation` applies those to the installed engine. `settings` classifies the engines' settings.
The package imports no engine and no torch.
"""
