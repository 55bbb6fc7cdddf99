"""Writing files so that a crash leaves the old content or the new, never a part."""

import os
import uuid
from pathlib import Path

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"


def write_atomically(path: PathLike, data: bytes) -> None:
    """Write `data` to `path`, making its folder if needed."""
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
