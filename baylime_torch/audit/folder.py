"""A run's output folder: its results, and the notes that make resuming safe.

A note is written before its result, and an outdated result is removed before that. So wherever
a process dies, a result that exists is whole and its note is true. No two processes write to one
file, so they need no locks.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..base.files import PARTIAL_SUFFIX, write_atomically
from .sources import FIGURE_SUFFIX, NOTES

_LONGEST_NAME = 240  # bytes; file systems allow 255, with the suffix


@dataclass(frozen=True)
class Note:
    """The image that a result, or a failure, came from.

    Attributes:
        name: The image's name in this folder.
        source: Its absolute path.
        target: The class that a CSV asked for.
        stamp: Its size and times of change, which spare reading it again. Empty if it was missing.
        digest: The SHA-256 of its bytes.
        error: Why it failed.
    """

    name: str
    source: str
    target: str | None = None
    stamp: str = ""
    digest: str = ""
    error: str = ""

    def still_true_of(self, path: Path) -> bool:
        """Whether a file has the noted content. One that cannot be read is taken to."""
        try:
            return stamp_of(path) == self.stamp or digest_of(path) == self.digest
        except OSError:
            return True


@dataclass(frozen=True)
class Folder:
    """The files of one run."""

    path: Path

    def result(self, name: str) -> Path:
        """Return where an image's explanation goes."""
        file = self.path / name
        if len(os.fsencode(file.name)) > _LONGEST_NAME:
            file = file.with_name(f"{file.name[:48]}-{key(file.name)}")
        return file.with_name(f"{file.name}.baylime")

    def note(self, name: str, kind: str = "image") -> Note | None:
        """Return the note on an "image" or a "failure", if there is one."""
        found = _read(self._file(kind, name))
        return found and Note(**found)

    def notes(self, kind: str) -> Iterator[Note]:
        """Yield every note on an "image" or a "failure"."""
        return (Note(**found) for found in self.read_all(kind))

    def write_note(self, note: Note) -> None:
        """Record a failure, or the source of the result that is about to be written."""
        self.write("failure" if note.error else "image", note.name, asdict(note))

    def forget_failure(self, name: str) -> None:
        """Remove the note on a failure, if there is one."""
        self._file("failure", name).unlink(missing_ok=True)

    def remove_result(self, name: str) -> None:
        """Remove an outdated result and its figure."""
        if (result := self.result(name)).exists():
            result.with_suffix(FIGURE_SUFFIX).unlink(missing_ok=True)
            result.unlink(missing_ok=True)

    def claim(self, run: dict[str, Any]) -> None:
        """Record a run's settings, unless another run has just recorded others."""
        mine = json.dumps(run["identity"], sort_keys=True)
        # Of two that write and then look, at least one sees the other.
        self.write("run", mine, run)
        if any(other["identity"] != run["identity"] for other in self.read_all("run")):
            self._file("run", mine).unlink(missing_ok=True)
            raise FileExistsError(
                f"A process with other settings or weights is writing to {self.path}. Give every "
                "process the same command, or this one another --out."
            )

    def write(self, kind: str, name: str, content: dict[str, Any]) -> None:
        """Write one note."""
        write_atomically(self._file(kind, name), json.dumps(content, indent=1).encode())

    def read_all(self, kind: str) -> Iterator[dict[str, Any]]:
        """Yield every note of a kind: "run", "command", "image" or "failure"."""
        return filter(None, map(_read, sorted((self.path / NOTES / kind).glob("*.json"))))

    def partial_files(self) -> list[Path]:
        """Return the files that are being written, or were when a process was killed."""
        return list(self.path.rglob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"))

    def _file(self, kind: str, name: str) -> Path:
        return self.path / NOTES / kind / f"{key(name)}.json"


def key(text: str) -> str:
    """Return a file name for any text."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def stamp_of(path: Path) -> str:
    """Return what changes whenever a file does. Unlike the mtime, the ctime cannot be set back."""
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def digest_of(path: Path) -> str:
    """Return the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        raise ValueError(
            f"{file} is damaged. Restore it, or start anew in another --out."
        ) from None
