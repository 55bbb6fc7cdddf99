"""Reading a CSV of image paths and targets."""

import csv
import io
import os
import re
from pathlib import Path

_PATH_COLUMN = re.compile(r"(image|img|photo)?(file)?(path|name)?s?")
_TARGET_COLUMN = re.compile(r"(target|class|label)(class|name|index|idx|id|e?s)?")
_MAX_BYTES = 2**30
_SCANNED_ROWS = 50  # a header comes within so many rows

Rows = list[tuple[int, list[str]]]  # each with its line number


def read_listing(file: Path) -> list[tuple[Path, str, str | None]]:
    """Return each row's image, its path as written, and its target if it has one.

    The columns are `path` and `target`. Without a header they are the first and the second.
    A relative path starts at the CSV's folder or, if no image is there, at the working folder.
    """
    rows = _rows(file)
    if not rows:
        return []
    start, path_at, target_at = _columns(file, rows)
    header = rows[start - 1][1] if start else []
    listed = []
    for line, cells in rows[start:]:
        if cells == header:
            continue  # several lists, joined
        if any(cells[len(header) or 2 :]):
            raise ValueError(
                f"{file}, line {line}: it has more cells than "
                f"{'the header' if header else 'a path and a target'}. Quote text that holds a "
                "comma, and name the columns path and target."
            )
        path, target = (
            cells[at] if at is not None and at < len(cells) else "" for at in (path_at, target_at)
        )
        if not path:
            raise ValueError(f"{file}, line {line}: the path is empty. Fill in or remove the row.")
        # A column of indices with gaps in it comes out of pandas as 3.0.
        listed.append((path.replace("\\", "/"), re.sub(r"^(\d+)[.,]0$", r"\1", target) or None))

    def holds_any(folder: Path) -> bool:
        return any(os.path.exists(folder / p) for p, _ in listed if not os.path.isabs(p))

    base = Path() if not holds_any(file.parent) and holds_any(Path()) else file.parent
    return [(base / os.path.expanduser(path), path, target) for path, target in listed]


def _rows(file: Path) -> Rows:
    """Return the rows that are not blank, split at the delimiter that makes a table of them."""
    if file.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{file} is over 1 GiB. Split it into several lists.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from None

    def split(text: str, delimiter: str) -> Rows:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        stripped = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        return [(line, cells) for line, cells in stripped if any(cells)]

    def merit(delimiter: str) -> tuple[int, int]:
        head = split(text[:20_000], delimiter)[:_SCANNED_ROWS]
        at = _header_row(head)
        return 0 if at is None else len(head[at][1]), sum(_has_suffix(c[0]) for _, c in head)

    try:
        rows = split(text, max(",;\t|", key=merit))
    except csv.Error as error:
        raise ValueError(f"Cannot read {file}: {error}. Look for an unclosed quote.") from None
    # An unclosed quote swallows the rows that follow it.
    if rows and "\n" in rows[-1][1][-1] and text.count('"') % 2:
        raise ValueError(f"{file} has an unclosed quote. Close it.")
    return rows


def _columns(file: Path, rows: Rows) -> tuple[int, int, int | None]:
    """Return the first row of data, and the columns of the path and of the target."""
    at = _header_row(rows)
    if at is None:
        if _has_suffix(rows[0][1][0]):
            return 0, 0, 1
        raise ValueError(
            f"{file} has no column named path. Give it the header path,target, or leave it out."
        )
    cells = rows[at][1]
    words = [_word(cell) for cell in cells]
    found = [i for i, word in enumerate(words) if word == "target"] or [
        i for i, word in enumerate(words) if _TARGET_COLUMN.fullmatch(word)
    ]
    if len(found) > 1:
        raise ValueError(
            f"{file} has the columns {' and '.join(cells[i] for i in found)}. Name the one to "
            "explain target."
        )
    return at + 1, _path_column(cells) or 0, found[0] if found else None


def _header_row(rows: Rows) -> int | None:
    """Return the fullest row that names a path column. A title or a class may be "Images" too."""
    named = [
        (at, sum(map(bool, cells)))
        for at, (_, cells) in enumerate(rows[:_SCANNED_ROWS])
        if _path_column(cells) is not None and not any(map(_has_suffix, cells))
    ]
    return max(named, key=lambda pair: pair[1])[0] if named else None


def _path_column(cells: list[str]) -> int | None:
    found = [(word, at) for at, cell in enumerate(cells) if (word := _word(cell)) not in ("", "s")]
    found = [(word, at) for word, at in found if _PATH_COLUMN.fullmatch(word)]
    best = max(found, key=lambda f: ("path" in f[0], "file" in f[0], f[0] != "name"), default=None)
    return None if best is None else best[1]


def _word(cell: str) -> str:
    return re.sub(r"[\s_#-]", "", cell.casefold())


def _has_suffix(cell: str) -> bool:
    return re.search(r"\.[A-Za-z]\w{1,3}$", cell) is not None
