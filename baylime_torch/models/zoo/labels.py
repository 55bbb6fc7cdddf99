"""Reading class names from a file."""

import ast
import json
import re
from pathlib import Path
from typing import Any

_NUMBER_FIRST = re.compile(
    r"""["']?(?P<number>\d+)["']?(?P<mark>\s*[,:;\t]\s*|[.)]?\s+)(?P<name>.+)"""
)
_NUMBER_LAST = re.compile(r"(?P<name>.+?)(?P<mark>\s*[,:;\t]\s*|\s+)(?P<number>\d+)")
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
            "in order or each after its index."
        ) from error


def _from_lines(lines: list[str]) -> list[str]:
    rows = [line for line in lines[bool(lines and _HEADER.fullmatch(lines[0])) :] if line]
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        found = [match for row in rows if (match := pattern.fullmatch(row))]
        if len(found) < max(len(rows), 2):
            continue
        pairs = [(int(match["number"]), match["name"].strip("\"'")) for match in found]
        numbers = [number for number, _ in pairs]
        marked = all(re.search("[,:;\t]", match["mark"]) for match in found)
        distinct = len({name for _, name in pairs}) > 1
        if marked or (sorted(numbers) == [*range(len(rows))] and distinct):
            return _in_order(pairs)
        # With only a space, a number may be part of the name, as in "20 mph" or "grade 1".
        if sorted(numbers) == [*range(1, len(rows) + 1)] != numbers:
            raise ValueError("its numbers are out of order, and may be indices or parts of names")
    return lines


def _from_literal(value: Any) -> list[str]:
    value = value.get("id2label", value) if isinstance(value, dict) else dict(enumerate(value))
    if all(isinstance(v, int) for v in value.values()) and not all(
        str(k).isdecimal() for k in value
    ):
        value = {index: name for name, index in value.items()}  # ImageFolder's class_to_idx
    # Keras's list of ImageNet classes has each name after its WordNet id.
    return _in_order([(int(k), str(v[-1] if isinstance(v, list) else v)) for k, v in value.items()])


def _in_order(pairs: list[tuple[int, str]]) -> list[str]:
    numbers = sorted(number for number, _ in pairs)
    if numbers not in ([*range(len(pairs))], [*range(1, len(pairs) + 1)]):
        raise ValueError("its indices have gaps or repeats")
    return [name for _, name in sorted(pairs)]
