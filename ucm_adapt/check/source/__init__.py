"""Where the sources come from, and how a file is cut into statements.

`targets` turns what the user names into a release. It uses `environment` for an installed engine
and `wheels` for a published one, and both give the `files` of each module. `outline` cuts a file
into statements, with the help of `tokens`, and `syntax` reads their libcst trees. Nothing here
knows what a name means: that is the job of `resolve`.
"""
