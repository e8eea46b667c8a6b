"""Formats rows of text as a table, for a terminal or for a Markdown page.

A cell can hold a user's text, such as a path or a model's name, and is always shown as text. Its
control characters are escaped, and it is never parsed as a number: a namespace id of `001e3` must
not be printed as `1000`.

`tabulate` is imported only when a table is made, so an engine's process never loads it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ucm_adapt.log import printable


def plain(rows: Sequence[Sequence[str]], right_aligned: Collection[int] = ()) -> str:
    """Returns the rows in columns that are two spaces apart. The first row is the heading.

    `right_aligned` holds the indexes of the columns to align to the right.
    """
    from tabulate import tabulate

    cells = [[printable(cell) for cell in row] for row in rows]
    alignment = ["right" if index in right_aligned else "left" for index in range(len(rows[0]))]
    return tabulate(cells, tablefmt="plain", colalign=alignment, disable_numparse=True)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """Returns a Markdown table, padded to read well in a terminal. The first row is the heading.

    Markdown within a cell, such as `**no**`, is kept, so this is only for the project's own text.
    """
    from tabulate import tabulate

    heading, *body = ([printable(cell).replace("|", r"\|") for cell in row] for row in rows)
    return tabulate(body, heading, tablefmt="github", disable_numparse=True)
