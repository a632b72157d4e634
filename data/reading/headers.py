"""Finds a table's header and delimiter, below any title or `#` comments.

The header is the first line that names a wanted column. But a row may also hold the word "text", so
a line is taken only if nothing above it could be the header of the same table.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from statistics import mode
from typing import NamedTuple

Lines = Iterator[tuple[int, str]]

_HEAD_CHARACTERS = 1 << 16  # how far into a file the header is looked for
_MOST_TITLES = 20
_MOST_TITLES_OF_ONE_COLUMN = 3  # where nothing tells a title from a row
_DECLARATION = re.compile(r"sep=(.)\n")  # Excel's way to declare the delimiter
_NUMBER = re.compile(r"[-+]?\d")


class HeadLine(NamedTuple):
    """A line near the top of a table, split as if it were the header."""

    number: int
    text: str
    delimiter: str
    is_candidate: bool  # whether it names a wanted column

    @property
    def next_number(self) -> int:
        return self.number + self.text.count("\n")

    @property
    def is_spaced(self) -> bool:
        return self.text.count(f"{self.delimiter} ") == self.text.count(self.delimiter) > 0

    @property
    def cells(self) -> list[str]:
        """Leaves out the empty cells with which a spreadsheet pads a short line."""
        cells = _split(self.text, self.delimiter)
        while cells and not cells[-1].strip():
            cells.pop()
        return cells

    @property
    def is_comment(self) -> bool:
        """A cell of just `#` is the usual name of a column of row numbers."""
        names_row_numbers = len(self.cells) > 1 and self.cells[0].strip() == "#"
        return self.text.lstrip('" ').startswith("#") and not names_row_numbers

    @property
    def ends_in_quotes(self) -> bool:
        """Whether a quoted cell goes on in the next line."""
        rows = csv.reader(io.StringIO(self.text + "\n"), delimiter=self.delimiter)
        return len(list(rows)) == 1 and not self.is_comment

    @property
    def holds_numbers(self) -> bool:
        return any(_NUMBER.match(cell.strip()) for cell in self.cells)


def find_header(
    lines: Lines, delimiter: str | None, usual: str, fields: Sequence[str], skip_titles: bool
) -> tuple[HeadLine, list[tuple[int, str]]]:
    """Returns the header, and the lines from the header on that were taken from `lines`.

    If no line will do, this returns the likeliest, so that an error can list its columns.
    """
    held: list[tuple[int, str]] = []
    head: list[HeadLine] = []
    size = plain_lines = 0
    for number, text in lines:
        if head and head[-1].ends_in_quotes:
            start = head.pop()
            head.append(_head_line(start.number, start.text + text, delimiter, usual, fields))
            plain_lines += 1
        elif not plain_lines and (declared := _DECLARATION.fullmatch(text)):
            delimiter = delimiter or declared[1]
        elif text.strip(",;\t \n"):
            head.append(_head_line(number, text, delimiter, usual, fields))
            plain_lines += not head[-1].is_comment
        if head:
            held.append((number, text))
            size += len(text)
        if size > _HEAD_CHARACTERS or plain_lines > _MOST_TITLES + 1:
            break
    head = head or [HeadLine(1, "", usual, False)]
    header = _choose(head) if skip_titles else head[0]
    return header, [line for line in held if line[0] >= header.number]


def is_wanted(column: str, fields: Sequence[str]) -> bool:
    prefix = f"{column.strip().casefold()}."
    return any(f"{field.strip().casefold()}.".startswith(prefix) for field in fields)


def _head_line(
    number: int, text: str, delimiter: str | None, usual: str, fields: Sequence[str]
) -> HeadLine:
    def merit(delimiter: str) -> tuple[bool, int]:
        cells = _split(text, delimiter)
        return any(is_wanted(cell, fields) for cell in cells), len(cells)

    delimiter = delimiter or max([usual, ",", ";", "\t", "|"], key=merit)
    return HeadLine(number, text, delimiter, is_candidate=merit(delimiter)[0])


def _split(text: str, delimiter: str) -> list[str]:
    # Only the start, since the line may be a row that holds a whole book.
    return next(csv.reader(io.StringIO(text[:_HEAD_CHARACTERS]), delimiter=delimiter), [])


def _choose(head: Sequence[HeadLine]) -> HeadLine:
    plain = [line for line in head if not line.is_comment]
    for place, line in enumerate(head):
        if not line.is_candidate:
            continue
        above = [other for other in plain if other.number < line.number]
        below = plain[len(above) :] if line.is_comment else head[place + 1 :]
        if below and _is_preamble(line, below[0]):
            continue
        is_double_spaced = bool(below) and below[0].number > line.next_number
        if _are_titles(above, line, is_double_spaced):
            return line
        break
    # The error will list the columns of the first line that is as wide as most.
    lines = plain or head
    width = mode(len(line.cells) for line in lines)
    likeliest = next(line for line in lines if len(line.cells) == width)
    return lines[0] if likeliest.is_candidate else likeliest


def _is_preamble(line: HeadLine, following: HeadLine) -> bool:
    """Whether a line only mentions a wanted column, as `# columns: id,text` does."""
    if not following.is_candidate or following.holds_numbers:
        return False
    is_title = len(line.cells) == 1 < len(following.cells) and line.delimiter == following.delimiter
    return line.is_comment or is_title


def _are_titles(above: Sequence[HeadLine], header: HeadLine, is_double_spaced: bool) -> bool:
    """Whether none of the lines above a would-be header can be a part of its table."""
    if len(header.cells) == 1 and len(above) > _MOST_TITLES_OF_ONE_COLUMN:
        return False
    if any(line.text.startswith("```") for line in above):
        return False  # The fence that closes this Markdown block would be read as a row.
    as_wide = [line for line in above if len(line.cells) >= max(len(header.cells), 2)]
    if not as_wide:
        return True
    if header.holds_numbers:
        return False
    if header.number > above[-1].next_number and not is_double_spaced:
        return True  # A blank line or a comment sets the table apart.
    # Any of these could be the real header, unless it holds a date or reads as a sentence.
    return all(line.holds_numbers or (line.is_spaced and not header.is_spaced) for line in as_wide)
