"""Matching a command's images with the results that its folder already holds."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..base.files import first_free
from ..results.explanation import Explanation
from .folder import Folder, Note, mistake_of, stamp_of, subject_of
from .ranks import Rank
from .sources import Item, full_name


@dataclass
class Work:
    """A process's share of the items, by what is to be done with them.

    Attributes:
        todo: To explain. Those that failed before come last, so that they cannot block a run.
        done: Finished earlier, each with its result.
        changed: How many of `todo` have a result of the file, or its true class, as it was.
        gone: How many results were newly found to have lost their image, or to predate its edit.
        others: The items of the other processes.
        besides: How many results the folder holds that this command does not ask for.
    """

    todo: list[Item] = field(default_factory=list)
    done: list[tuple[Item, Path]] = field(default_factory=list)
    changed: int = 0
    gone: int = 0
    others: list[Item] = field(default_factory=list)
    besides: int = 0


def find_photos(folder: Folder, items: Sequence[Item]) -> dict[Note, Path]:
    """Return where each result's image is now or, if it is missing, where it should be.

    It is looked for at its old path and at its old place beside the folder, then by its content
    among the items that have no result of theirs, then wherever its old neighbours have gone.
    """
    given = {item.path: item.name for item in items}
    photos = _noted_photos(folder, "image", items)
    lost = {note: path for note, path in photos.items() if not note.still_true_of(path)}
    if not lost:
        return photos

    sizes = {note.stamp.partition(":")[0] for note in lost}
    known = {path for note, path in photos.items() if note not in lost}
    spare: dict[str, dict[str, Path]] = defaultdict(dict)  # by content, then by name
    for path, name in given.items():
        if path not in known and os.path.isfile(path) and str(path.stat().st_size) in sizes:
            spare[folder.note_on(name, path).digest][name] = path
    found: dict[tuple[Path, str], Path] = {}  # by the old path and content
    for note in sorted(lost, key=lambda note: note.name not in spare[note.digest]):
        if (lost[note], note.digest) not in found and (alike := spare[note.digest]):
            name = note.name if note.name in alike else next(iter(alike))
            found[lost[note], note.digest] = alike.pop(name)
    went = {old.parent: new.parent for (old, _), new in found.items() if _is_missing(old.parent)}
    for note, old in lost.items():
        follows = went.get(old.parent, old.parent) / old.name
        photos[note] = found.get((old, note.digest)) or follows
    return photos


def sort_out(
    folder: Folder,
    items: Sequence[Item],
    photos: Mapping[Note, Path],
    target: str | None,
    rank: Rank,
) -> Work:
    """Return this process's work, with each item under the name that it has in this folder.

    The notes are brought up to date on the way. Each is its image's process's, or else the first's.
    """
    notes_of = defaultdict(list)
    for note, path in photos.items():
        notes_of[path].append(note)
    items_of = defaultdict(list)
    for item in items:
        items_of[item.path].append(item)
    holders = {  # of the names that stay
        note.name: path
        for note, path in photos.items()
        if path in _places(folder, note) or path not in items_of
    }
    roots = {item.root for item in items}
    work = Work(besides=sum(len(note.asked) for note in photos))

    mine = []
    for at, group in enumerate(items_of.values()):
        name, notes = _name_in(folder, group[0], notes_of, holders)
        group = [replace(item, name=name) for item in group]
        asked = {spelled for note in notes for spelled in note.asked}
        work.besides -= sum((item.target or target) in asked for item in group)
        if at % rank.size != rank.index:
            work.others += group
            continue
        if not folder.has_note(name) and folder.result(name).exists():
            raise ValueError(
                f"{folder.result(name)} was not written by this run, and would be replaced. Move "
                "it, or give another --out."
            )
        mine.append((group, notes))

    # All make way first, as images may have taken each other's names.
    moving = [
        (g[0], n) for g, notes in mine if {n.name for n in notes} - {g[0].name} for n in notes
    ]
    moving.sort(key=lambda pair: not pair[1].still_true_of(pair[0].path))
    aside = [folder.move(note, note.name, f"{note.stem}.moving") for _, note in moving]
    moved = {
        note: folder.move(now, item.name, item.name + note.stem.removeprefix(note.name))
        for (item, note), now in zip(moving, aside, strict=True)
    }
    for group, notes in mine:
        notes = [moved.get(note, note) for note in notes]
        checked = dict(filter(None, (_checked(folder, n, group[0], roots) for n in notes)))
        for item in group:
            answers = [note for note in checked if (item.target or target) in note.asked]
            if current := [note for note in answers if _is_current(note, checked)]:
                work.done.append((item, folder.result(current[0].stem)))
            else:
                work.todo.append(item)
                work.changed += bool(answers)

    for path, notes in notes_of.items() if rank.index == 0 else ():
        for note in notes:
            now = _refreshed(folder, note, path, roots)
            if path not in _places(folder, note):  # its place may change only with its name
                now = replace(note, outdated=now.outdated)
            if now != note:
                folder.write_note(now)
                work.gone += now.outdated and not note.outdated
    failed = _failed_before(folder, _noted_photos(folder, "failure", items), work, target, rank)
    work.todo.sort(key=lambda item: item.name in failed)
    return work


def unfinished(folder: Folder, items: Iterable[Item], target: str | None) -> int:
    """Return how many items have neither a result nor a recorded failure."""
    notes = (note for kind in ("image", "failure") for note in folder.notes(kind))
    ended = {(note.name, asked) for note in notes if not note.outdated for asked in note.asked}
    return sum((item.name, item.target or target) not in ended for item in items)


def _noted_photos(folder: Folder, kind: str, items: Sequence[Item]) -> dict[Note, Path]:
    """Return each note's image: at its old path, unless it has moved with the folder."""
    given, parents = {item.path for item in items}, {item.path.parent for item in items}
    photos = {}
    for note in folder.notes(kind):
        source, beside = _places(folder, note)
        moved = source not in given and (beside.parent in parents or os.path.lexists(beside))
        photos[note] = beside if moved else source
    return photos


def _name_in(
    folder: Folder, item: Item, notes_of: dict[Path, list[Note]], holders: dict[str, Path]
) -> tuple[str, list[Note]]:
    """Return an image's name in the folder, and take its notes out of `notes_of`."""
    notes = notes_of.pop(item.path, [])
    if stayed := next((note for note in notes if item.path in _places(folder, note)), None):
        return stayed.name, notes  # though the working folder may be another
    name, holder = item.name, holders.get(item.name, item.path)
    if holder != item.path:
        twins = notes_of.get(holder)
        if not notes and twins and twins[0].still_true_of(item.path):
            return name, notes_of.pop(holder)  # a copy of the data, as on a node's own disk
        name = first_free(Path(full_name(item.path)), lambda n: n.as_posix() in holders).as_posix()
    holders[name] = item.path
    return name, notes


def _checked(
    folder: Folder, note: Note, item: Item, roots: set[Path]
) -> tuple[Note, Explanation] | None:
    """Rewrite a note for its image as it is now. Return it and its result, if that is whole."""
    if not (result := folder.load(note.stem, note.input)):
        return None
    now = replace(
        _refreshed(folder, note, item.path, roots),
        subject=subject_of(result),
        input=result.settings.input_digest,
        true_class=item.true_class or note.true_class,
    )
    if now != note:
        folder.write_note(now)
    return now, result


def _is_current(note: Note, results: Mapping[Note, Explanation]) -> bool:
    """Whether a result is of the file and the label as they are, and has any contrast it needs."""
    result, subjects = results[note], {other.subject for other in results if not other.outdated}
    if result.predicted_class is None:  # of format 1, or without classes; only its note has labels
        return not note.outdated
    labelled = note.true_class == result.true_class
    return labelled and not note.outdated and mistake_of(result) in (None, *subjects)


def _refreshed(folder: Folder, note: Note, photo: Path, roots: set[Path]) -> Note:
    """Return a note with its image's present place and state, if they can be seen."""
    moved = replace(note, source=str(photo), route=folder.route_to(photo))
    if note.still_true_of(photo):
        return replace(moved, stamp=stamp_of(photo), outdated=False)
    seen = os.access(photo, os.R_OK) or _is_deleted(photo, roots)
    return replace(moved, outdated=True) if seen else note


def _failed_before(
    folder: Folder, photos: Mapping[Note, Path], work: Work, target: str | None, rank: Rank
) -> set[str]:
    """Return the images that failed last time, and forget failures that no longer matter."""
    todo = {(item.name, item.target or target) for item in work.todo}
    mine = {item.name for item in work.todo} | {item.name for item, _ in work.done}
    theirs = {item.name for item in work.others}
    failed = set()
    for note, photo in photos.items():
        if (note.name, *note.asked) in todo:
            failed.add(note.name)
            if note == note.failed(note.error):  # else 0.1.0 filed it, under another stem
                continue
        nobodys = rank.index == 0 and note.name not in theirs
        if note.name in mine or (nobodys and _is_missing(photo)):
            folder.forget(note)
    return failed


def _places(folder: Folder, note: Note) -> tuple[Path, Path]:
    """Return an image's old path, and where it would be had it moved with the folder."""
    beside = folder.real / note.route if note.route else note.source
    return Path(note.source), Path(os.path.normpath(beside))


def _is_deleted(path: Path, roots: set[Path]) -> bool:
    """Whether a file is missing from a folder that is there, unlike one on an unplugged disk."""
    near = [path.parent, *roots.intersection(path.parents)]
    return _is_missing(path) and any(map(os.path.isdir, near))


def _is_missing(path: Path) -> bool:
    """Whether nothing is at a path. A file that may not be looked at could be there."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
