"""Which images a run covers, and the name and seed of each."""

import glob
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from PIL import Image

from ..base.files import PathLike
from .listing import read_listing

if TYPE_CHECKING:  # a bad path is refused before torch is loaded
    from ..results.record import Class

MAX_IMAGES = 5_000_000
NOTES = "_baylime"  # the folder of a run's own notes
FIGURE_SUFFIX = ".baylime.png"
SITE_MARK = ".baylime-report"  # in a folder of a report's pictures, which are no inputs

# With formats that cannot be read, so that they are reported as failures and not passed over.
_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|gif|bmp|tiff?|webp|avif|jp2|p[bgnp]m|tga|hei[cf]|dcm|jxl)"
)
_SNIFFED_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP")


@dataclass(frozen=True, slots=True)
class Item:
    """One image of a run, with one target.

    Attributes:
        path: Its absolute path.
        name: Unique, and a function of the path alone: the way from the working folder or, for
            a file outside it, from the root.
        relative: Its path below the folder or glob that was given, or as a CSV spells it; for a
            file given alone, its file name. Its seed comes from this.
        target: The class that a CSV asks for.
        label: Its true class, as a CSV spells it.
        true_class: The index and the name of its true class, once the model is known.
        error: Why a folder at this path could not be searched.
    """

    path: Path
    name: str
    relative: str
    target: str | None = None
    label: str | None = None
    true_class: "Class | None" = None
    error: str = ""

    @property
    def root(self) -> Path:
        """The folder that was searched for it, or that its list's paths start at."""
        depth = len(PurePath(self.relative).parts)
        return self.path.parents[depth - 1] if depth < len(self.path.parts) else self.path.parent


@dataclass
class Skipped:
    """What a search passed over: files that are no images, and each list's unused columns."""

    files: set[Path] = field(default_factory=set)
    columns: dict[Path, list[str]] = field(default_factory=dict)


def find_images(paths: Sequence[PathLike], skipped: Skipped | None = None) -> list[Item]:
    """Return the images in files, folders, globs and CSVs, once for each target, sorted by name.

    Folders are searched to any depth. Hidden files and this package's own output are left out.

    Args:
        paths: As on the command line.
        skipped: Filled with what is passed over.

    Raises:
        ValueError: A path does not exist, a CSV cannot be read, or there is no image.
    """
    here = Path.cwd()
    found: dict[str, list[Item]] = {}
    for given in paths:
        for item in _expand(Path(given).expanduser(), skipped or Skipped()):
            path = here / item.path
            if ".." in path.parts:  # by the file system, as a link may come before the dots
                path = Path(os.path.realpath(path.parent), path.name)
            name = path.relative_to(here).as_posix() if here in path.parents else full_name(path)
            found.setdefault(name, []).append(replace(item, path=path, name=name))
            if len(found) > MAX_IMAGES:
                raise ValueError(f"There are over {MAX_IMAGES:,} images. Audit them in parts.")
    if not found:
        raise ValueError(
            f"Found no image in {', '.join(map(str, paths[:3]))}{', …' * (len(paths) > 3)}. "
            "Give image files, folders that hold some, or a CSV of their paths."
        )
    return [item for name in sorted(found) for item in _merged(found[name])]


def full_name(path: Path) -> str:
    """Return an absolute path as a name that can go below an output folder."""
    drive = "".join(filter(str.isalnum, path.drive))
    return PurePath(drive, *path.parts[1:]).as_posix()


def image_seed(seed: int, relative: str) -> int:
    """Return an image's seed: 32 bits, which a spreadsheet keeps, of a hash of the two."""
    return int.from_bytes(hashlib.sha256(os.fsencode(f"{seed}:{relative}")).digest()[:4])


def _merged(mentions: list[Item]) -> list[Item]:
    """Return an item for each target that one name came up with."""
    first = mentions[0]
    if len(mentions) == 1:
        return mentions
    if other := next((item for item in mentions if item.path != first.path), None):
        raise ValueError(
            f"{first.path} and {other.path} would both be named {first.name}. Run the command "
            "from another folder."
        )
    relative = max((item.relative for item in mentions), key=lambda text: (len(text), text))
    targets = dict.fromkeys(item.target for item in mentions if item.target) or [None]
    labels = {item.label for item in mentions if item.label}
    if len(labels) > 1 and not labels <= set(targets):
        raise ValueError(
            f"{first.name} has the true labels {' and '.join(sorted(labels))}. Keep one."
        )
    label = labels.pop() if len(labels) == 1 else None  # several labels are only targets
    return [replace(first, relative=relative, target=target, label=label) for target in targets]


def _expand(given: Path, skipped: Skipped) -> Iterator[Item]:
    """Yield the images that one argument stands for, still without their names."""
    if given.suffix.lower() in (".csv", ".tsv") and given.is_file():
        rows, skipped.columns[given] = read_listing(given)
        yield from (
            Item(row.path, "", PurePath(row.written).as_posix(), row.target, row.label)
            for row in rows
        )
        return
    if os.path.lexists(given):
        base, matches = given if os.path.isdir(given) else given.parent, [given]
    else:
        base = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, given.parts))
        if base == given:
            raise ValueError(f"Cannot read {given}: no such file or folder. Check the path.")
        matches = sorted(_glob(given))
        if not matches:
            raise ValueError(f"Cannot read {given}: no file matches it. Check the path.")
    walked: set[str] = set()
    for match in matches:
        for path, error in _walk(match, walked) if os.path.isdir(match) else [(match, "")]:
            if not error and (os.path.isdir(path) or (path != given and _is_output(path))):
                continue
            if error or _is_image(path):
                yield Item(path, "", path.relative_to(base).as_posix(), error=error)
            else:
                skipped.files.add(path)


def _glob(pattern: Path) -> Iterator[Path]:
    """Yield a pattern's matches. `glob` itself would follow links in circles at a `**`."""
    if "**" not in pattern.parts:
        yield from map(Path, glob.glob(str(pattern)))
        return
    at = pattern.parts.index("**")
    walked: set[str] = set()
    for top in filter(os.path.isdir, _glob(Path(*pattern.parts[:at]))):
        for folder in filter(os.path.isdir, (path for path, _ in _walk(top, walked))):
            yield from _glob(Path(glob.escape(str(folder)), *pattern.parts[at + 1 :]))


def _walk(folder: Path, walked: set[str]) -> Iterator[tuple[Path, str]]:
    """Yield a folder and all below it, each folder with any error in listing it.

    Links are followed, but no folder is entered twice.
    """
    if (real := os.path.realpath(folder)) in walked:
        return
    walked.add(real)
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: (entry.is_symlink(), entry.name))
    except OSError as error:
        yield folder, f"Cannot search {folder}: {error.strerror}."
        return
    yield folder, ""
    for entry in entries:
        if entry.name.startswith(".") or entry.name in (NOTES, "__MACOSX", "lost+found"):
            continue
        if os.path.isdir(entry):  # unlike the entry's own method, it bears a link to itself
            yield from _walk(folder / entry.name, walked)
        else:
            yield folder / entry.name, ""


def _is_output(path: Path) -> bool:
    in_report = os.path.exists(path.parent / SITE_MARK)
    return in_report or path.name.endswith((".baylime", FIGURE_SUFFIX))


def _is_image(path: Path) -> bool:
    if os.path.exists(path) and not os.path.isfile(path):
        return False  # reading a pipe would never end
    if _IMAGE_SUFFIX.fullmatch(path.suffix.lower()):
        return True
    try:
        with Image.open(path, formats=_SNIFFED_FORMATS):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
