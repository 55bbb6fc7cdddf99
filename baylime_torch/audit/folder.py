"""An audit's folder: its results, and the notes that say what each was made from.

A result is identified by its image and by what it explains. It is only ever replaced, in one step,
by a newer result of the same. A damaged note counts as none, so its image is explained again.
"""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..base.files import PARTIAL_SUFFIX, first_free, write_atomically
from ..games.targets import Contrast
from ..results.explanation import Explanation, load
from ..results.record import Class, Record
from .sources import FIGURE_SUFFIX, NOTES

_LONGEST_NAME = 240  # bytes; file systems allow 255, with the suffix
_REQUIRED = {
    "run": {"identity"},
    "command": {"folder", "arguments", "images"},
    "image": {"name", "source"},
    "failure": {"name", "source", "error"},
}


@dataclass(frozen=True, slots=True)
class Note:
    """The image that a result, or a failure, came from.

    Attributes:
        name: The image's name in this folder.
        source: Its absolute path.
        route: The way to it from this folder, which survives a move of the two together.
        stamp: Its size and times of change, which spare reading it again. Empty if it was missing.
        digest: The SHA-256 of its bytes.
        asked: Each target, as it was spelled, that this answers. None is the predicted class.
            The contrast that comes with an error answers none.
        stem: The result's path in this folder, without the suffix. A note is filed under it.
        subject: What the result explains, as `subject_of` gives it.
        input: The result's checksum of the preprocessed image.
        true_class: The image's, as it was last given.
        outdated: The image has since changed or gone.
        error: Why it failed.
    """

    name: str
    source: str
    route: str = ""
    stamp: str = ""
    digest: str = ""
    asked: tuple[str | None, ...] = ()
    stem: str = ""
    subject: str = ""
    input: str = ""
    true_class: Class | None = None
    outdated: bool = False
    error: str = ""

    @property
    def kind(self) -> str:
        """The subfolder that it is filed in."""
        return "failure" if self.error else "image"

    def failed(self, error: str) -> "Note":
        """Return the note on a failure to explain this image for what was asked."""
        return replace(self, stem="\n".join(filter(None, [self.name, *self.asked])), error=error)

    def still_true_of(self, path: Path) -> bool:
        """Whether a file can be read and has the noted content."""
        try:
            return stamp_of(path) == self.stamp or digest_of(path) == self.digest
        except OSError:
            return False


@dataclass(frozen=True)
class Folder:
    """The files of one audit."""

    path: Path

    @functools.cached_property
    def real(self) -> Path:
        """Its absolute path, through links."""
        return self.path.resolve()

    def result(self, stem: str) -> Path:
        """Return where an explanation goes."""
        file = self.path / stem
        if len(os.fsencode(file.name)) > _LONGEST_NAME:
            file = file.with_name(f"{file.name[:48]}-{key(file.name)}")
        return file.with_name(f"{file.name}.baylime")

    def load(self, stem: str, input: str = "") -> Explanation | None:
        """Return a result, unless it is missing, damaged, or not of the given `Note.input`."""
        try:
            result = load(self.result(stem))
        except ValueError:
            return None
        return result if input in ("", result.settings.input_digest) else None

    def save(self, note: Note, explanation: Explanation) -> Path:
        """Write a result and its note, and return where.

        An image's first result has the image's name. Others have their subject added to it.
        """
        subject, digest = subject_of(explanation), explanation.settings.input_digest
        note = replace(note, subject=subject, input=digest, true_class=explanation.true_class)
        stem = self._place(note)
        earlier, result = self.note(stem), self.result(stem)
        if earlier and (earlier.digest, earlier.subject) == (note.digest, subject):
            note = replace(note, asked=tuple(dict.fromkeys(earlier.asked + note.asked)))
        result.with_suffix(FIGURE_SUFFIX).unlink(missing_ok=True)
        explanation.save(result)
        if (note := replace(note, stem=stem)) != earlier:
            self.write_note(note)
        return result

    def _place(self, note: Note) -> str:
        second = f"{note.name}.{note.subject}"
        if self._replaces(note, second):
            return second
        if note.asked and self._reserve(note, note.name):
            return note.name
        return first_free(Path(second), lambda p: not self._reserve(note, p.as_posix())).as_posix()

    def _replaces(self, note: Note, stem: str) -> bool:
        """Whether what this audit wrote at `stem` gives way to the result that `note` describes."""
        if earlier := self.note(stem):
            alike = earlier.subject == note.subject or set(earlier.asked) & set(note.asked)
            return earlier.name == note.name and bool(alike)
        if not self.has_note(stem) or not self.result(stem).exists():
            return False  # a note without a result may be one that another process is writing
        result = self.load(stem)  # the note is damaged
        return result is None or subject_of(result) == note.subject

    def _reserve(self, note: Note, stem: str) -> bool:
        """Take a result's place, unless another result, or another process, has it."""
        file = self._file("image", stem)
        file.parent.mkdir(parents=True, exist_ok=True)
        if not self.result(stem).exists():
            with contextlib.suppress(FileExistsError), file.open("xb") as opened:
                opened.write(_encoded(asdict(replace(note, stem=stem))))
                return True
        return self._replaces(note, stem)

    def move(self, note: Note, name: str, stem: str) -> Note:
        """Give a result, its figure and its note another image's name, and the first free stem."""
        free = first_free(Path(stem), lambda path: self.result(path.as_posix()).exists())
        renamed = replace(note, name=name, stem=free.as_posix())
        old, new = self.result(note.stem), self.result(renamed.stem)
        self.write_note(renamed)
        new.parent.mkdir(parents=True, exist_ok=True)
        for suffix in (".baylime", FIGURE_SUFFIX):
            with contextlib.suppress(FileNotFoundError):
                old.with_suffix(suffix).replace(new.with_suffix(suffix))
        if renamed.stem != note.stem:
            self.forget(note)
        return renamed

    def note_on(self, name: str, path: Path) -> Note:
        """Return a note on an image as it is now."""
        note = Note(name, str(path), self.route_to(path))
        with contextlib.suppress(OSError):  # decoding it will name the cause
            return replace(note, stamp=stamp_of(path), digest=digest_of(path))
        return note

    def route_to(self, path: Path) -> str:
        """Return the way from this folder to a file; on another Windows drive, its path."""
        return os.path.relpath(path, self.real) if path.drive == self.real.drive else str(path)

    def has_note(self, stem: str) -> bool:
        """Whether a result has a note, damaged or not."""
        return self._file("image", stem).exists()

    def note(self, stem: str) -> Note | None:
        """Return the note on a result, if there is one."""
        found = _read(self._file("image", stem))
        return _as_note(found, self._first_options) if found else None

    def notes(self, kind: str) -> Iterator[Note]:
        """Yield every note on an "image" or a "failure"."""
        return (_as_note(found, self._first_options) for found in self.read_all(kind))

    def commands(self) -> list[dict[str, Any]]:
        """Return the commands that wrote here, each with its options and the name of its note."""
        return [
            {"name": repr({"folder": found["folder"], "arguments": found["arguments"]})}
            | {"options": self._first_options, "besides": 0, "finished": False}  # as of 0.1.0
            | found
            for found in self.read_all("command")
        ]

    @functools.cached_property
    def _first_options(self) -> dict[str, Any]:
        """Return the options that 0.1.0 noted once for the whole folder, if it wrote this one."""
        return next((run["options"] for run in self.read_all("run") if "options" in run), {})

    def write_note(self, note: Note) -> None:
        """Record a failure, or the source of a result."""
        self.write(note.kind, note.stem, asdict(note))

    def forget(self, note: Note) -> None:
        """Remove a note, if it is there."""
        self.remove(note.kind, note.stem)

    def write(self, kind: str, name: str, content: dict[str, Any]) -> None:
        """Write one note."""
        write_atomically(self._file(kind, name), _encoded(content))

    def remove(self, kind: str, name: str) -> None:
        """Remove one note, if it is there."""
        self._file(kind, name).unlink(missing_ok=True)

    def read_all(self, kind: str) -> Iterator[dict[str, Any]]:
        """Yield every whole note of a kind: "run", "command", "image" or "failure"."""
        return filter(None, map(_read, sorted((self.path / NOTES / kind).glob("*.json"))))

    def partial_files(self) -> list[Path]:
        """Return the files that are being written, or were when a process was killed."""
        return list(self.path.rglob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"))

    def _file(self, kind: str, name: str) -> Path:
        return self.path / NOTES / kind / f"{key(name)}.json"


def subject_of(result: Record) -> str:
    """Return what a result explains, as a part of a file's name."""
    target = result.target
    if isinstance(target, Contrast):
        return f"{target.a}-not-{target.b}"
    if isinstance(target, int):
        return str(target)
    return f"{type(target).__name__.lower()}-{key(result.label)[:8]}"


def mistake_of(result: Record) -> str | None:
    """Return the subject of the contrast that goes with an error; None for any other result."""
    predicted, true = result.predicted_class, result.true_class
    wrong = predicted and true and predicted.number != true.number
    return f"{predicted.number}-not-{true.number}" if predicted and true and wrong else None


def key(text: str) -> str:
    """Return a file name for any text."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def stamp_of(path: Path) -> str:
    """Return what changes whenever a file does. Unlike the mtime, the ctime cannot be set back."""
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def digest_of(path: Path) -> str:
    """Return the SHA-256 of a file."""
    if not path.is_file():  # reading a pipe would never end
        raise FileNotFoundError(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _encoded(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1).encode()


def _read(file: Path) -> dict[str, Any] | None:
    try:
        found = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return (
        found if isinstance(found, dict) and found.keys() >= _REQUIRED[file.parent.name] else None
    )


def _as_note(found: dict[str, Any], options: dict[str, Any]) -> Note:
    """Return a stored note. Those of 0.1.0 have no stem, and at most a listed target."""
    known = {name: value for name, value in found.items() if name in Note.__dataclass_fields__}
    asked = found.get("asked", [found.get("target") or options.get("target")])
    known["true_class"] = known.get("true_class") and Class(*known["true_class"])
    return replace(Note(**known), stem=found.get("stem", found["name"]), asked=tuple(asked))
