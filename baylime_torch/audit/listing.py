"""Reading a CSV of image paths, targets and true labels."""

import csv
import io
import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path

# The headers of each role, without case, spaces and underscores. Earlier patterns are preferred.
_PATH = (
    "path",
    "(image|img|photo)?(file)?paths?",
    "(image|img|photo)?file(name)?s?",
    "(image|img|photo)(name)?s?",
    "names?",
)
_TARGET = ("target", "(target|class|label)(class|name|index|idx|id|e?s)?")
_TRUE = (
    "(y?true|actual|gt|(ground)?truth)(class|label)?(name|index|idx|id)?",
    "label(name|index|idx|id|s)?",
)
_ROLES = {_PATH: "path", _TARGET: "target", _TRUE: "true_class"}
_MAX_BYTES = 2**30
_SCANNED_ROWS = 50  # a header comes within so many rows


@dataclass(frozen=True, slots=True)
class Listed:
    """An image in a list: its path, that path as it is written, its target and its true label."""

    path: Path
    written: str
    target: str | None = None
    label: str | None = None


def read_listing(file: Path) -> tuple[list[Listed], list[str]]:
    """Return a list's rows, and the names of its columns that are not used.

    The columns are `path`, `target` and `true_class`; one named `label` stands in for either of
    the last two. Without a header, path and target are the first and the second.
    A relative path starts at the CSV's folder or, if no image is there, at the working folder.
    """
    header, rows = _table(file)
    columns = [_column(file, header, role) for role in _ROLES] if header else [0, 1]
    listed = []
    for line, cells in rows:
        if any(cells[len(header) or 2 :]):
            raise ValueError(
                f"{file}, line {line}: it has more cells than "
                f"{'the header' if header else 'a path and a target'}. Quote text that holds a "
                "comma, and name the columns path and target."
            )
        path, *classes = (dict(enumerate(cells)).get(at, "") for at in columns)
        if not path:
            raise ValueError(f"{file}, line {line}: the path is empty. Fill in or remove the row.")
        # A column of indices with gaps in it comes out of pandas as 3.0.
        classes = [re.sub(r"^(\d+)[.,]0+$", r"\1", name) for name in classes]
        listed.append((path.replace("\\", "/"), [name or None for name in classes]))

    def holds_any(folder: Path) -> bool:
        return any(os.path.exists(folder / p) for p, _ in listed if not os.path.isabs(p))

    base = Path() if not holds_any(file.parent) and holds_any(Path()) else file.parent
    unused = [name for at, name in enumerate(header) if name and at not in columns]
    return [Listed(base / os.path.expanduser(p), p, *classes) for p, classes in listed], unused


def _table(file: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the header, which may be empty, and the rows below it with their line numbers."""
    if file.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{file} is over 1 GiB. Split it into several lists.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from None

    def split(delimiter: str, most: int | None = None) -> list[tuple[int, list[str]]]:
        lines = io.StringIO(text)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=not most)
        rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        return list(itertools.islice((row for row in rows if any(row[1])), most))

    def header_in(rows: list[tuple[int, list[str]]]) -> tuple[int, list[str]]:
        """Return the fullest row that names a path column. A title may be "Images" too."""
        named = (r for r in rows if _named(r[1], _PATH) and not any(map(_has_suffix, r[1])))
        return max(named, key=lambda row: sum(map(bool, row[1])), default=(0, []))

    # csv.Sniffer is no help: it fails on one column, on titles, and on rows that lack a target.
    def merit(delimiter: str) -> tuple[int, int]:
        rows = split(delimiter, _SCANNED_ROWS)
        return len(header_in(rows)[1]), sum(_has_suffix(cells[0]) for _, cells in rows)

    try:
        rows = split(max(",;\t|", key=merit))
    except csv.Error as error:
        raise ValueError(f"Cannot read {file}: {error}. Look for an unclosed quote.") from None
    start, header = header_in(rows[:_SCANNED_ROWS])
    if rows and not header and not _has_suffix(rows[0][1][0]):
        raise ValueError(
            f"{file} has no column named path. Give it the header path,target, or leave it out."
        )
    return header, [(line, cells) for line, cells in rows if line > start and cells != header]


def _column(file: Path, header: list[str], patterns: tuple[str, ...]) -> int:
    """Return the one column of a role, or −1."""
    found = _named(header, patterns)
    if len(found) > 1:
        raise ValueError(
            f"{file} has the columns {' and '.join(header[at] for at in found)}. Keep one, or "
            f"name the one to use {_ROLES[patterns]}."
        )
    return found[0] if found else -1


def _named(cells: list[str], patterns: tuple[str, ...]) -> list[int]:
    words = [re.sub(r"[\s_#-]", "", cell.casefold()) for cell in cells]
    found = ([at for at, word in enumerate(words) if re.fullmatch(p, word)] for p in patterns)
    return next(filter(None, found), [])


def _has_suffix(cell: str) -> bool:
    return re.search(r"\.[A-Za-z]\w{1,3}$", cell) is not None
