"""Lays text out in a given number of columns, without ever breaking an id, a URI or a command.

The results are plain strings, so a report can be put together with joins and f-strings. Rich's own tables are not
used, because they cut or fold a word that does not fit, and loading them would slow the offline commands.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence

_GAP = "  "
# In a narrower column, prose is harder to read than on lines of its own.
_NARROWEST_PROSE = 24
# A sentence can begin with gpuyard or pip too, so a command of theirs must have an option, or only a few words.
_COMMAND = r"(?:aws|cdk|npm) [a-z].*|(?:gpuyard|pip)(?: [a-z].* --?[a-z].*|(?: [^ ]+){1,3}$)"
# A word, with the spaces before it. A command counts as one word: one in backticks, or one that ends the text and
# either is all of it or follows a colon.
_WORD = re.compile(rf"(?:^ *|(?<=:) +)(?:{_COMMAND})| *(?:`[^`]*`|[^ ])+")


class Verbatim(str):
    """A table cell that is never wrapped although it has spaces, such as a file's name."""


def text_width(text: str) -> int:
    """Returns how many columns of a terminal the text takes. Chinese characters and emoji take two each."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _words(text: str) -> list[str]:
    return [text] if isinstance(text, Verbatim) else _WORD.findall(text)


def wrap_line(text: str, width: int) -> list[str]:
    """Breaks a line between words, and keeps its indentation. A word that is too long sticks out."""
    if text_width(text) <= width:
        return [text]
    lines: list[str] = []
    indent = text[: len(text) - len(text.lstrip(" "))]
    for word in _words(text):
        if lines and text_width(lines[-1] + word) <= width:
            lines[-1] += word
        else:
            lines.append(indent + word.lstrip(" ") if lines else word)
    return lines or [""]


def _column_widths(rows: Sequence[Sequence[str]], width: int) -> list[int] | None:
    """Narrows the widest columns until the table fits. Returns None if it cannot fit and stay readable."""
    columns = list(zip(*rows, strict=True))
    natural = [max(map(text_width, column)) for column in columns]
    room = width - len(_GAP) * (len(columns) - 1)
    if sum(natural) <= room:
        return natural
    least = [min(each, _NARROWEST_PROSE) for each in natural]
    # A long word in the last column has nothing to its right that it could push out of line.
    for index, column in enumerate(columns[:-1]):
        least[index] = max([least[index], *(text_width(word.lstrip()) for cell in column for word in _words(cell))])
    for limit in range(room, 0, -1):
        widths = [max(low, min(high, limit)) for low, high in zip(least, natural, strict=True)]
        if sum(widths) <= room:
            return widths
    return None


def _row_lines(row: Sequence[str], widths: Sequence[int], right: Collection[int], width: int) -> list[str]:
    lines = []
    for parts in itertools.zip_longest(*map(wrap_line, row, widths), fillvalue=""):
        pads = [" " * (room - text_width(part)) for part, room in zip(parts, widths, strict=True)]
        cells = [pads[index] + part if index in right else part + pads[index] for index, part in enumerate(parts)]
        line = _GAP.join(cells).rstrip()
        if text_width(line) <= width or len(cells) == 1:
            lines.append(line)
        else:
            # A word that is too long for the last column gets a line of its own, where it has more room.
            lines += filter(None, [_GAP.join(cells[:-1]).rstrip(), _GAP + parts[-1]])
    return lines


def table_lines(rows: Sequence[Sequence[str]], width: int, *, has_header: bool, right: Collection[int]) -> list[str]:
    """Aligns rows in columns. The last columns, if there is no room for them, go below their row with their heading."""
    if not rows:
        return []
    kept = len(rows[0])
    while not (widths := _column_widths([row[:kept] for row in rows], width)) and kept > 1:
        kept -= 1
    headings = rows[0] if has_header else [""] * len(rows[0])
    lines = []
    for index, row in enumerate(rows):
        moved = [] if has_header and index == 0 else list(zip(headings[kept:], row[kept:], strict=True))
        below = [
            _GAP + line
            for heading, cell in moved
            if cell
            for line in wrap_line(type(cell)(f"{heading}: {cell}") if heading else cell, width - len(_GAP))
        ]
        if any(row[:kept]) or not below:
            lines += _row_lines(row[:kept], widths or [width], right, width)
        lines += below
    return lines
