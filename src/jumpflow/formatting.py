"""Plain-text formatting for terminals and messages."""

from collections.abc import Iterable
from typing import Any

MAX_ROWS = 60


def replace_control_characters(text: str) -> str:
    """Return `text` as one line in which no character can act as a terminal control code."""
    return "".join(character if character.isprintable() else "?" for character in text)


def format_name_list(names: Iterable[object], max_count: int = 12) -> str:
    """Return up to `max_count` quoted names, and the number of any others."""
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:max_count]) + (f" and {len(quoted) - max_count} more" if len(quoted) > max_count else "")


def format_cells(rows: list[dict[str, Any]], digits: int) -> list[list[str]]:
    """Return a header and the first `MAX_ROWS` rows as text, without the columns that are null throughout."""

    def format_cell(cell: Any) -> str:
        if isinstance(cell, float):
            return f"{cell:,.0f}" if 10**digits <= abs(cell) < 1e15 else f"{cell:,.{digits}g}"
        return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else replace_control_characters(str(cell))

    names = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in names if any(row.get(name) is not None for row in rows)]
    table = [[format_cell(row.get(name)) for name in columns] for row in rows[:MAX_ROWS]]
    if len(rows) > MAX_ROWS:
        table.append([f"and {len(rows) - MAX_ROWS:,} more", *[""] * (len(columns) - 1)])
    return [[format_cell(name.replace("_", " ")) for name in columns], *table]


def format_section(title: str, rows: list[dict[str, Any]], digits: int = 4) -> list[str]:
    """Return the lines of a titled table, or no lines if `rows` is empty."""
    if not rows:
        return []
    table = format_cells(rows, digits)
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["", title, *("  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in table)]
