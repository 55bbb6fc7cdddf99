"""Which images a run covers, and the name and seed of each."""

import glob
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from PIL import Image

from ..base.files import PathLike
from .listing import read_listing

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
    """One image of a run.

    Attributes:
        path: Its absolute path.
        name: Unique, and a function of the path alone: the way from the working folder or, for
            a file outside it, from the root.
        relative: Its path below the folder or glob that was given, or as a CSV spells it; for a
            file given alone, its file name. Its seed comes from this.
        target: The class that a CSV asks for.
    """

    path: Path
    name: str
    relative: str
    target: str | None = None


def find_images(
    paths: Sequence[PathLike], skipped: Callable[[Path], object] = lambda path: None
) -> list[Item]:
    """Return the images in files, folders, globs and CSVs, each once, sorted by name.

    Folders are searched to any depth. Hidden files and this package's own output are left out.

    Args:
        paths: As on the command line.
        skipped: Told each file that is passed over as no image.

    Raises:
        ValueError: A path does not exist, a CSV cannot be read, or there is no image.
    """
    here = Path.cwd()
    found: dict[str, Item] = {}
    for given in paths:
        for path, relative, target in _expand(Path(given).expanduser(), skipped):
            path = here / path
            if ".." in path.parts:  # by the file system, as a link may come before the dots
                path = Path(os.path.realpath(path.parent), path.name)
            name = path.relative_to(here).as_posix() if here in path.parents else full_name(path)
            item = Item(path, name, relative, target)
            found[name] = _merged(found[name], item) if name in found else item
            if len(found) > MAX_IMAGES:
                raise ValueError(f"There are over {MAX_IMAGES:,} images. Audit them in parts.")
    if not found:
        raise ValueError(
            f"Found no image in {', '.join(map(str, paths[:3]))}{', …' * (len(paths) > 3)}. "
            "Give image files, folders that hold some, or a CSV of their paths."
        )
    return [found[name] for name in sorted(found)]


def full_name(path: Path) -> str:
    """Return an absolute path as a name that can go below an output folder."""
    drive = "".join(filter(str.isalnum, path.drive))
    return PurePath(drive, *path.parts[1:]).as_posix()


def image_seed(seed: int, relative: str) -> int:
    """Return an image's seed: 32 bits, which a spreadsheet keeps, of a hash of the two."""
    return int.from_bytes(hashlib.sha256(os.fsencode(f"{seed}:{relative}")).digest()[:4])


def _merged(first: Item, second: Item) -> Item:
    """Return the one item for a name that came up twice, whichever came first."""
    if first.path != second.path:
        raise ValueError(
            f"{first.path} and {second.path} would both be named {first.name}. Run the command "
            "from another folder."
        )
    if len({first.target, second.target} - {None}) > 1:
        raise ValueError(
            f"{first.name} is listed with the targets {first.target!r} and {second.target!r}. "
            "A run explains one class an image: give the other a list and a run of its own."
        )
    relative = max(first.relative, second.relative, key=lambda text: (len(text), text))
    return replace(first, relative=relative, target=first.target or second.target)


def _expand(
    given: Path, skipped: Callable[[Path], object]
) -> Iterator[tuple[Path, str, str | None]]:
    if given.suffix.lower() in (".csv", ".tsv") and given.is_file():
        for path, written, target in read_listing(given):
            yield path, PurePath(written).as_posix(), target
        return
    if os.path.lexists(given):
        base, matches = given if given.is_dir() else given.parent, [given]
    else:
        base = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, given.parts))
        if base == given:
            raise ValueError(f"Cannot read {given}: no such file or folder. Check the path.")
        matches = [Path(match) for match in sorted(glob.glob(str(given), recursive=True))]
        if not matches:
            raise ValueError(f"Cannot read {given}: no file matches it. Check the path.")
    walked: set[Path] = set()
    for match in matches:
        for path in _walk(match, walked) if match.is_dir() else [match]:
            if path != given and _is_output(path):
                continue
            if _is_image(path):
                yield path, path.relative_to(base).as_posix(), None
            else:
                skipped(path)


def _walk(folder: Path, walked: set[Path]) -> Iterator[Path]:
    """Yield the files below a folder. Links are followed, but no folder is entered twice."""
    if (real := folder.resolve()) in walked:
        return
    walked.add(real)
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: (entry.is_symlink(), entry.name))
    for entry in entries:
        if entry.name.startswith(".") or entry.name in (NOTES, "__MACOSX", "lost+found"):
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, walked)
        else:
            yield folder / entry.name


def _is_output(path: Path) -> bool:
    in_report = os.path.exists(path.parent / SITE_MARK)
    return in_report or path.name.endswith((".baylime", FIGURE_SUFFIX))


def _is_image(path: Path) -> bool:
    if not path.is_file() and path.exists():
        return False  # reading a pipe would never end
    if _IMAGE_SUFFIX.fullmatch(path.suffix.lower()):
        return True
    try:
        with Image.open(path, formats=_SNIFFED_FORMATS):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
