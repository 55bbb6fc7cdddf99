"""Tables for spreadsheets."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from numbers import Real

_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def csv_text(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Return a CSV in which no text can be read as a formula, and numbers stay numbers.

    Text is quoted, and gets a leading apostrophe if it starts like a formula. None and NaN are
    empty. Encode it as "utf-8-sig" for Excel to show names outside ASCII.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    return buffer.getvalue()


def _cell(value: object) -> object:
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return ""
    if isinstance(value, Real) and math.isfinite(value):
        return value
    text = printable(str(value))
    # A spreadsheet set to split at semicolons ignores quotes that do not open one of its cells.
    return ";".join(
        f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part
        for part in text.split(";")
    )


def printable(text: str) -> str:
    """Return text with control characters and undecodable bytes spelled as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
