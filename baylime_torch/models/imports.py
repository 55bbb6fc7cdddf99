"""Importing the user's own code by name."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def imported(spec: str, kind: str) -> Iterator[Any]:
    """Yield what "module:name" or "file.py:name" names, while its folder can be imported from."""
    source, _, name = spec.rpartition(":")
    file = Path(source).expanduser() if source.endswith(".py") else None
    folder = str(file.resolve().parent if file else Path.cwd())
    sys.path.insert(0, folder)  # a console script does not look in the working folder
    try:
        importlib.invalidate_caches()
        try:
            module = importlib.import_module(file.stem if file else source)
        except (ModuleNotFoundError, TypeError) as error:
            raise ValueError(
                f"Unknown {kind} {spec!r}: {error}. For your own code, write module:name or "
                "file.py:name."
            ) from error
        if file and Path(module.__file__ or "").resolve() != file.resolve():
            raise ValueError(f"Another module is already named {file.stem!r}. Rename {file}.")
        if not hasattr(module, name):
            raise ValueError(f"Unknown {kind} {spec!r}: {source} has no {name!r}. Check the name.")
        yield getattr(module, name)
    finally:
        sys.path.remove(folder)
