"""Rows and numbers of a CSV file, however a person or a spreadsheet saved it."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

from itercast_schemas.errors import ExportError

_DELIMITERS = ",;\t|"
TOTALS = r"(?i:(grand |sub)?totals?:?|sum:?)"
_NEEDS_APOSTROPHE = re.compile(rf"[\s=+\-@#']|{TOTALS}$")
_HEADER_SEARCH_ROWS = 200
_HEADER_SEARCH_CHARACTERS = 100_000


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, place: int) -> str:
        return self.cells[place] if place < len(self.cells) else ""


class Sheet(NamedTuple):
    delimiter: str
    titles: list[Row]
    """What stands above the header."""
    header: Row
    rows: list[Row]
    """Without the blank ones."""


def read_sheet(text: str, header_score: Callable[[list[str]], int]) -> Sheet | None:
    """Split at the delimiter and the row that give the best header, if any scores above 1."""
    best_score, best = 1, None
    start = "\n".join(text[:_HEADER_SEARCH_CHARACTERS].split("\n")[:_HEADER_SEARCH_ROWS])
    for delimiter in _DELIMITERS:
        for place, row in enumerate(_rows(start, delimiter)):
            if (score := header_score(row.cells)) > best_score:
                best_score, best = score, (delimiter, place)
    if best is None:
        return None
    delimiter, place = best
    rows = _rows(text, delimiter)
    return Sheet(delimiter, rows[:place], rows[place], rows[place + 1 :])


def as_cell(text: str) -> str:
    """An apostrophe keeps a name from being taken for a formula, a comment or a total."""
    return f"'{text}" if _NEEDS_APOSTROPHE.match(unicodedata.normalize("NFKC", text)) else text


def from_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and as_cell(cell[1:]) == cell else cell


def _rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [_clean(cell) for cell in cells]) for cells in reader]
    except csv.Error as cause:
        raise ExportError(f"line {reader.line_num}: {cause}.") from cause
    return [row for row in rows if any(row.cells)]


def _clean(cell: str) -> str:
    cell = unicodedata.normalize("NFC", cell).replace("\N{NO-BREAK SPACE}", " ")
    return cell.replace("\N{ZERO WIDTH SPACE}", "").replace("\ufeff", "").strip()


def _pattern(mark: str, separator: str) -> re.Pattern[str]:
    groups = rf"[1-9]\d{{0,2}}(?:[{separator} '\u2019_\u202f\u2009]\d{{3}})+"
    return re.compile(
        rf"\+?(?:(?:{groups}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d{{1,3}})?"
    )


_NUMBER_WITH_MARK = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def readings(cell: str) -> dict[str, Decimal]:
    """The cell's value under each decimal mark that can spell it. No value is negative."""
    if cell.isdecimal():
        return dict.fromkeys(_NUMBER_WITH_MARK, Decimal(cell))
    return {
        mark: Decimal(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(mark, "."))
        for mark, pattern in _NUMBER_WITH_MARK.items()
        if pattern.fullmatch(cell)
    }
