"""Reading a folder of results into cards, with what its audits noted about them."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..audit.folder import Folder, Note, stamp_of
from ..audit.pipeline import default_workers, helpers
from ..audit.sources import NOTES
from ..base.files import PathLike
from ..base.progress import progress_bar
from .cards import Card, make_card, picture_name

MAX_RESULTS = 200_000  # a page of about 60 MB
_WORTH_PROCESSES = 1000  # results


@dataclass(frozen=True)
class Contents:
    """What a folder holds, as far as is known without reading a result.

    Attributes:
        folder: It may be an audit's, hold several audits, be a part of one, or hold saved results.
        files: Each result, in the order of the names, with its note or else a stand-in.
        failures: The name and the cause of each image that could not be explained.
        outdated: How many results were left out, as their image has gone or changed.
        missing: How many results the audit lacks, at least.
    """

    folder: Folder
    files: dict[Path, Note]
    failures: list[tuple[str, str]]
    outdated: int
    missing: int


def survey(results: PathLike, outdated: bool = False) -> Contents:
    """Return a folder's contents, with or without the outdated results."""
    folder = Folder(Path(results).expanduser())
    files, audits = _search(folder)

    def within(kind: str) -> Iterator[tuple[Folder, Note]]:
        for audit in audits:
            for note in audit.notes(kind):
                if (path := audit.path / note.name).is_relative_to(folder.real):
                    yield audit, replace(note, name=path.relative_to(folder.real).as_posix())

    notes = {audit.result(note.stem): note for audit, note in within("image")}
    failures = [(note.name, note.error) for _, note in within("failure")]
    if not files and not failures:
        raise ValueError(f"{results} holds no .baylime file. Give the --out of baylime explain.")
    lost = sum(not note.outdated for file, note in notes.items() if file not in files)
    for file in files - notes.keys():
        name = file.relative_to(folder.real).as_posix().removesuffix(".baylime")
        notes[file] = Note(name, "", asked=("",))
    ended = len(failures) + sum(len(notes[file].asked) for file in files)
    planned = [c["images"] + c["besides"] for c in folder.commands() if not c["finished"]]
    shown = [file for file in files if outdated or not notes[file].outdated]
    shown.sort(key=lambda file: (notes[file].name, len(file.name), file))
    return Contents(
        folder,
        {file: notes[file] for file in shown},
        failures,
        outdated=sum(bool(notes[file].asked) for file in files.difference(shown)),
        missing=max(lost, max(planned, default=0) - ended),
    )


def read_cards(
    contents: Contents,
    shelf: Path | None = None,
    progress: bool | None = None,
    processes: bool = False,
) -> tuple[list[Card], list[tuple[str, str]]]:
    """Return a card for each image and class, and the failures, damaged results among them.

    Args:
        contents: What to read.
        shelf: The folder in which to draw the pictures that it lacks.
        progress: As in `BayLime`.
        processes: Read many results in worker processes.
    """
    root, notes, workers = contents.folder.real, contents.files.values(), default_workers()
    files = [file.relative_to(root).as_posix() for file in contents.files]
    pictures = [picture_name(file, stamp_of(root / file)) for file in files]
    processes = processes and workers > 1 and len(files) >= _WORTH_PROCESSES
    read, failures = [], [*contents.failures]
    known: dict[object, Any] = {}  # one copy of the settings, not one for each image
    with helpers(workers, processes) as pool, progress_bar(len(files), "images", progress) as bar:
        make = functools.partial(make_card, root, shelf=shelf)
        made = pool.map(make, files, (note.name for note in notes), pictures, chunksize=32)
        for note, card in zip(notes, made, strict=True):
            if isinstance(card, str):
                failures.append((note.name, card))
            else:
                settings = known.setdefault(card.settings, card.settings)
                read.append((note, _completed(card, note, settings)))
            bar.update()
    return _with_contrasts(read), sorted(failures)


def _completed(card: Card, note: Note, settings: frozenset[tuple[str, str]]) -> Card:
    """Return a card with the classes that its note knows and a result of format 1 does not."""
    exclusive = {("task", "multiclass"), ("task", "binary")} & settings
    predicted = card.predicted or (card.subject if exclusive and None in note.asked else None)
    return replace(card, settings=settings, true=note.true_class or card.true, predicted=predicted)


def _with_contrasts(read: Sequence[tuple[Note, Card]]) -> list[Card]:
    """Return the cards that were asked for. An error's contrast joins it, and is no card."""

    def mistake(card: Card) -> Any:
        true, predicted = card.true, card.predicted
        return (
            card.input,
            card.seed,
            card.settings,
            true and predicted and (predicted.number, true.number),
        )

    contrasts = {
        (card.input, card.seed, card.settings, card.rivals): card for _, card in read if card.rivals
    }
    cards = [
        card if card.rivals else replace(card, contrast=contrasts.get(mistake(card)))
        for note, card in read
        if note.asked
    ]
    joined = {card.contrast for card in cards}
    return [card for card in cards if card not in joined]


def _search(folder: Folder) -> tuple[set[Path], list[Folder]]:
    """Return the `.baylime` files below a folder, and the audits that they may belong to."""
    if not folder.path.is_dir():
        raise ValueError(f"{folder.path} is not a folder. Give the --out of baylime explain.")
    files: set[Path] = set()
    audits = [Folder(above) for above in folder.real.parents if os.path.isdir(above / NOTES)][:1]
    for parent, folders, names in os.walk(folder.real):
        if NOTES in folders:
            audits.append(Folder(Path(parent)))
            folders.remove(NOTES)
        named = (n for n in names if n.endswith(".baylime") and not n.startswith("._"))  # macOS's
        files.update(filter(os.path.isfile, (Path(parent, name) for name in named)))
        if len(files) > MAX_RESULTS:
            raise ValueError(
                f"{folder.path} holds over {MAX_RESULTS:,} explanations, too many for one page. "
                "Report on its subfolders one by one."
            )
    return files, audits
