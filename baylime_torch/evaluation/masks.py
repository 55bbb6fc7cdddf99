"""Matching the masks of where objects lie with their images."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

from ..image.maps import MapLike


def masks_by_name(masks: Any, names: Iterable[str]) -> dict[str, MapLike]:
    """Return a mask for each image's name, from a folder, one file, a mapping or a list."""
    names = list(dict.fromkeys(names))
    if isinstance(masks, str | os.PathLike):
        path = Path(masks).expanduser()
        if not path.exists():
            raise ValueError(f"Cannot read masks from {masks}: no such file or folder.")
        found = _in_folder(path, names) if path.is_dir() else dict.fromkeys(names, path)
    elif isinstance(masks, Mapping):
        found = {str(name): mask for name, mask in masks.items()}
    elif len(masks) != len(names):
        raise ValueError(f"There are {len(names)} images but {len(masks)} masks. Give one each.")
    else:
        found = dict(zip(names, masks, strict=True))
    if missing := [name for name in names if name not in found]:
        raise ValueError(
            f"{len(missing)} of {len(names)} images have no mask, such as {missing[0]}. Name each "
            "mask as its image is named; the suffix may differ."
        )
    return dict(found)


def _in_folder(folder: Path, names: list[str]) -> dict[str, Path]:
    """An image's mask is the file whose path in the folder is the longest end of the image's."""
    files = defaultdict(list)
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        files[file.relative_to(folder).with_suffix("").parts].append(file)
    owners: dict[Path, str] = {}
    for name in names:
        parts = PurePath(name).with_suffix("").parts
        fitting = next((files[parts[n:]] for n in range(len(parts)) if parts[n:] in files), [])
        if len(fitting) > 1:
            raise ValueError(f"{fitting[0]} and {fitting[1]} both fit {name}. Remove one.")
        for file in fitting:
            if owners.setdefault(file, name) != name:
                raise ValueError(
                    f"{file} fits both {owners[file]} and {name}. Sort the masks into folders as "
                    "the images are."
                )
    return {name: file for file, name in owners.items()}
