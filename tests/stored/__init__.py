"""A small store in each format, kept as its first release wrote it. Never write them again.

`contents` says what they hold, and `write_format_1` and `write_format_2` how they were made. The
files are in `root`, and tests/unit/store/test_stored_formats.py reads them with today's code.
"""
