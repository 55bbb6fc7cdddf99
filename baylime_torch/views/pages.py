"""Filling HTML templates, in which users' text stays text."""

from pathlib import Path
from typing import Any

import jinja2

from ..base.files import PathLike, write_atomically
from .style import NEGATIVE, POSITIVE, POSITIVE_TEXT

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.globals.update(NEGATIVE=NEGATIVE, POSITIVE=POSITIVE, POSITIVE_TEXT=POSITIVE_TEXT)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}


def render(template: str, **values: Any) -> str:
    """Return a filled template. Lone surrogates, which no file can hold, become question marks."""
    return _TEMPLATES.get_template(template).render(values).encode(errors="replace").decode()


def write_page(path: PathLike, page: str) -> None:
    """Write a page atomically, but never in place of an explanation."""
    if Path(path).suffix.lower() == ".baylime":
        raise ValueError(f"{path} is named like an explanation. Give the page a name in .html.")
    write_atomically(path, page.encode())
