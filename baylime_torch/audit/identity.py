"""What all results in one folder must share, and the check that they do."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..base.errors import ChangedError
from ..explainer import BayLime
from ..image.maps import is_file
from .folder import Folder, Note, key

# Files count by their content, and the others do not keep results from sharing a folder.
_NOT_COMPARED = ("weights", "labels", "device", "progress", "target")
_IN_WORDS = {
    "weights": "other model weights",
    "labels": "other class names",
    "maps": "another content in a file that an option names",
    "behaviour": "another preprocessing or model",
}


def identity_of(explainer: BayLime, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return what all results in one folder must share."""
    return {name: value for name, value in options.items() if name not in _NOT_COMPARED} | {
        "device": explainer.runs_on.type,
        "weights": explainer.weights_digest(),
        "labels": key(repr(explainer.model.labels)),
        "maps": _maps(options),
        "task": explainer.model.task,
        "returns": explainer.model.returns,
        "behaviour": _preprocessing(explainer),
    }


def _maps(options: Mapping[str, Any]) -> str | None:
    """Return a checksum of the maps that options name, if they name any."""
    names = "segments", "region", "prior", "mask", "similar_to"
    files = [options[name] for name in names if is_file(options[name])]
    return key(repr([Path(file).expanduser().read_bytes() for file in files])) if files else None


def _preprocessing(explainer: BayLime) -> str | None:
    """Return a checksum of what the preprocessing makes of a fixed picture, if it takes it."""
    noise = np.random.RandomState(0).randint(0, 256, (256, 320, 3), np.uint8)  # a frozen stream
    try:
        return explainer.prepare(Image.fromarray(noise), segments="grid:4").digest()
    except Exception:  # it may want grey images, or a face. A finished photo is checked too.
        return None


def preprocessing_of(explainer: BayLime, images: Iterable[tuple[str, Any]]) -> list[str]:
    """Return a line on how the first of these named images that can be read is preprocessed."""
    for name, image in images:
        with contextlib.suppress(ValueError):  # the run reports it, as this image's failure
            described = explainer.prepare(image, segments="grid:4").describe()
            return [f"Preprocessing, for {name}: {described}."]
    return []


def recorded(folder: Folder) -> list[dict[str, Any]]:
    """Return the identities that a folder's notes hold. Each command repeats its run's."""
    notes = (*folder.read_all("run"), *folder.read_all("command"))
    return [note["identity"] for note in notes if "identity" in note]


def differences(folder: Folder, identity: Mapping[str, Any]) -> list[str]:
    """Return, in words, how the folder's results were made otherwise. `compile` may be None."""
    found = []
    for earlier in recorded(folder):
        for name, now in identity.items():
            was = earlier.get(name, now if name == "behaviour" else None)
            if was == now or (name == "compile" and now is None):
                continue
            old, new = (" ".join(option_words(name, value)) for value in (was, now))
            change = f"{old} (now {new or 'left out'})" if old else f"the default (now {new})"
            found.append(_IN_WORDS.get(name, change))
    return list(dict.fromkeys(found))


def behaves_otherwise(folder: Folder, photos: Mapping[Note, Path], explainer: BayLime) -> list[str]:
    """Ask the model about a finished image again, for what no option or checksum shows.

    That is the model's code, and weights that a function keeps hidden.
    """
    for note, photo in photos.items():
        if not note.still_true_of(photo) or not (earlier := folder.load(note.stem, note.input)):
            continue
        try:
            explainer.extend(earlier, photo, 0)
        except ChangedError:
            return [_IN_WORDS["behaviour"]]
        break
    return []


def claim(folder: Folder, identity: dict[str, Any]) -> None:
    """Record a run's identity, unless another run has just recorded another."""
    mine = json.dumps(identity, sort_keys=True)
    folder.write("run", mine, {"identity": identity})  # of two that write, then look, one sees both
    if differences(folder, identity):
        folder.remove("run", mine)
        raise FileExistsError(
            f"A process with other settings or weights is writing to {folder.path}. Give every "
            "process the same command, or this one another --out."
        )


def option_words(name: str, value: object) -> list[str]:
    """Return an option as it is typed; nothing for None."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    return [] if value is None else [f"--{flag}", str(value)]
