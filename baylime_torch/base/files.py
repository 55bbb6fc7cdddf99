"""Writing files without harm to those that exist."""

import itertools
import os
import uuid
from collections.abc import Callable
from pathlib import Path

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"


def write_atomically(path: PathLike, data: bytes) -> None:
    """Write `data` to `path`, making its folder. A crash leaves the old content or the new."""
    path = Path(path).expanduser().resolve()  # through a link, to the file that it names
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def first_free(folder: Path, taken: Callable[[Path], object]) -> Path:
    """Return the first of out, out-2, out-3… that is not `taken`."""
    others = (Path(f"{folder if folder.name else 'out'}-{n}") for n in itertools.count(2))
    return next(path for path in itertools.chain([folder], others) if not taken(path))
