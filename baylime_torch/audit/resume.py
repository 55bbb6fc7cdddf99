"""Comparing a run with what its folder already holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors

from ..base.errors import ChangedError
from ..explainer import BayLime
from ..results.explanation import load
from ..results.record import library_versions
from .folder import Folder, key
from .sources import Item, full_name

# Files count by their content, and the others do not bear on a result.
_NOT_COMPARED = ("weights", "labels", "device", "progress")
_IN_WORDS = {
    "weights": "other model weights",
    "labels": "other class names",
    "version": "another version of baylime_torch",
}


@dataclass
class Work:
    """A process's images, by what is to be done with them.

    Attributes:
        todo: To explain. Those that failed before come last, so that they cannot block a run.
        done: Finished earlier.
        changed: How many of `todo` have a result that no longer matches the file or its target.
    """

    todo: list[Item] = field(default_factory=list)
    done: list[Item] = field(default_factory=list)
    changed: int = 0


def identity_of(explainer: BayLime, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return what all results in one folder must share."""
    return {name: value for name, value in options.items() if name not in _NOT_COMPARED} | {
        "device": explainer.runs_on.type,
        "weights": explainer.weights_digest(),
        "labels": key(repr(explainer.model.labels)),
        "task": explainer.model.task,
        "returns": explainer.model.returns,
        "version": library_versions()["baylime_torch"],
    }


def differences(folder: Folder, identity: Mapping[str, Any], explainer: BayLime) -> list[str]:
    """Return, in words, how the folder's results were made otherwise. `compile` may be None."""
    found = []
    for run in folder.read_all("run"):
        for name, now in identity.items():
            was = run["identity"].get(name)
            if was == now or (name == "compile" and now is None):
                continue
            old, new = (option_words(name, value) for value in (was, now))
            found.append(
                _IN_WORDS.get(name)
                or f"{' '.join(old) or 'no ' + new[0]} (now {' '.join(new) or 'left out'})"
            )
        if not found and _behaves_otherwise(folder, explainer):
            found.append("another preprocessing or model")
    return found


def option_words(name: str, value: object) -> list[str]:
    """Return an option as it is typed; nothing for None."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    return [] if value is None else [f"--{flag}", str(value)]


def _behaves_otherwise(folder: Folder, explainer: BayLime) -> bool:
    """Predict a finished image again, for what no option or checksum shows.

    That is the model's code, its preprocessing, and weights that a function keeps hidden.
    """
    for note in folder.notes("image"):
        try:
            if not note.still_true_of(Path(note.source)):
                continue
            explainer.extend(load(folder.result(note.name)), note.source, 0)
        except ChangedError:
            return True
        except ValueError:
            continue
        break
    return False


def sort_out(folder: Folder, items: Sequence[Item]) -> Work:
    """Return which images are finished, each under the name that it has in this folder."""
    if not folder.path.exists():
        return Work(list(items))
    work = Work()
    failed: list[Item] = []
    for item in items:
        item = replace(item, name=_name_in(folder, item))
        note, result = folder.note(item.name), folder.result(item.name)
        if note and _is_whole(result):
            if note.target == item.target and note.still_true_of(item.path):
                work.done.append(item)
                continue
            work.changed += 1
        elif not note and result.exists():
            raise ValueError(
                f"{result} was not written by this run, and would be replaced. Move it, or give "
                "another --out."
            )
        (failed if folder.note(item.name, "failure") else work.todo).append(item)
    work.todo += failed
    return work


def _name_in(folder: Folder, item: Item) -> str:
    """Return an image's name, allowing for earlier commands from other working folders."""
    full = full_name(item.path)
    for name in (item.name, *(full.split("/", n)[-1] for n in range(full.count("/") + 1))):
        if (note := folder.note(name)) and note.source == str(item.path):
            return name
    note = folder.note(item.name)
    return full if note and not note.still_true_of(item.path) else item.name


def _is_whole(result: Path) -> bool:
    """Whether a result exists and was not cut short, as by an interrupted copy of the folder."""
    try:
        with safetensors.safe_open(result, "numpy"):
            return True
    except (FileNotFoundError, safetensors.SafetensorError):
        return False
