"""Formats every table that equishard prints."""

from collections.abc import Collection, Sequence

from tabulate import tabulate


def format_table(
    rows: Sequence[Sequence[str]], headers: Sequence[str] = (), *, right: Collection[int] = (), markdown: bool = False
) -> str:
    """Align cells in columns. Cells are printed as given: numbers are not parsed or reformatted.

    Args:
        rows: the cells of each row.
        headers: the column titles, if any.
        right: the indices of the columns to align right. The others align left.
        markdown: write a Markdown table instead of plain columns.
    """
    align = ["right" if column in right else "left" for column in range(len(rows[0]))] if rows else None
    return tabulate(rows, headers, "github" if markdown else "plain", disable_numparse=True, colalign=align)


def size(count: float) -> str:
    """A number of bytes, in words."""
    power = min(max((int(count).bit_length() - 1) // 10, 0), 4)
    return f"{count / 1024**power:,.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
