"""Reading class names from a file."""

import ast
import itertools
import json
import re
from pathlib import Path
from typing import Any

_FIELDS = r"\s*(?:[,:;\t|]|=>?|->)\s*"  # parts an index from a name, and is no part of either
_MARK = rf"(?P<mark>{_FIELDS}|\s+-\s+|[.)]?\s+|[-_.)])"
_NUMBER_FIRST = re.compile(rf"""["']?(?P<number>\d+)["']?{_MARK}(?P<name>.+)""")
_NUMBER_LAST = re.compile(rf"""(?P<name>.+?){_MARK}["']?(?P<number>\d+)["']?""")
_HEADER = re.compile(
    r"(\W*(class|label|category|id|idx|index|name|number|description)s?_?){2,}\W*", re.I
)


def read_labels(path: Path) -> list[str]:
    """Return class names by index, from one name a line, numbered lines, or a list or a dict."""
    try:
        text = path.expanduser().read_text("utf-8-sig").rstrip()
        if text.lstrip()[:1] + text[-1:] in ("[]", "{}") and re.search("[\"']", text):
            return _from_literal(
                json.loads(text) if path.suffix == ".json" else ast.literal_eval(text)
            )
        return _from_lines([line.strip() for line in text.splitlines()])
    except (OSError, ValueError, SyntaxError) as error:
        raise ValueError(
            f"Cannot read labels from {path}: {error}. Give a UTF-8 file with a name on each line, "
            "in order or each after its index and a comma, or a JSON list of the names."
        ) from error


def _from_lines(lines: list[str]) -> list[str]:
    rows = [line for line in lines if line]
    if rows and re.match(",.+,", rows[0]):  # pandas wrote its row numbers before two columns
        rows = [row.partition(",")[2] for row in rows]
    for pattern, start in itertools.product((_NUMBER_FIRST, _NUMBER_LAST), (0, 1)):
        found = [match for row in rows[start:] if (match := pattern.fullmatch(row))]
        if len(found) < max(len(rows) - start, 2):
            continue
        pairs = [(int(match["number"]), match["name"].strip("\"'")) for match in found]
        numbers, marks = [number for number, _ in pairs], {match["mark"] for match in found}
        in_fields = all(re.fullmatch(_FIELDS, mark) for mark in marks)
        if start and not (
            _HEADER.fullmatch(rows[0]) or (in_fields and re.search(_FIELDS, rows[0]))
        ):
            continue
        counted = sorted(numbers) in ([*range(len(pairs))], [*range(1, len(pairs) + 1)])
        # A number may also be part of the name, as in "20 mph", "grade 1" or "1_dog".
        if len({name for _, name in pairs}) == 1:
            break
        spaced = all(" " in mark for mark in marks)
        if in_fields or (counted and spaced and (0 in numbers or all(map(str.strip, marks)))):
            return _in_order(pairs)
        if counted and numbers != sorted(numbers) and (spaced or pattern is _NUMBER_FIRST):
            raise ValueError("its numbers are out of order, and may be indices or parts of names")
    return lines


def _from_literal(value: Any) -> list[str]:
    value = value.get("id2label", value) if isinstance(value, dict) else dict(enumerate(value))
    if not all(str(key).isdecimal() for key in value):
        value = {index: name for name, index in value.items()}  # ImageFolder's class_to_idx
    # Keras's list of ImageNet classes has each name after its WordNet id.
    return _in_order([(int(k), str(v[-1] if isinstance(v, list) else v)) for k, v in value.items()])


def _in_order(pairs: list[tuple[int, str]]) -> list[str]:
    numbers = sorted(number for number, _ in pairs)
    if numbers not in ([*range(len(pairs))], [*range(1, len(pairs) + 1)]):
        raise ValueError("its indices have gaps or repeats")
    return [name for _, name in sorted(pairs)]
