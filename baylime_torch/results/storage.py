"""The `.baylime` file: one safetensors file, described in docs/file-format.md."""

import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..base.files import PathLike, write_atomically
from ..bayes.posterior import Posterior
from ..bayes.prior import Prior, Shapes
from ..bayes.samples import Cells, Rivals, Samples
from ..games.targets import put_together, taken_apart
from ..image.frame import Frame
from ..image.segments import Segments
from .record import Class, Record, Settings

FORMAT_VERSION = 2
_KEY = "baylime"
_SCALARS = ("label", "prediction", "model_calls")
_CLASSES = ("predicted_class", "true_class")
_POSTERIOR_SCALARS = ("intercept", "r2", "trust", "precision", "noise_precision")


def write(path: PathLike, record: Record, posterior: Posterior) -> None:
    """Write an explanation atomically. Equal explanations give equal bytes."""
    tensors = {
        "photo": record.photo,
        "segment_index": record.partition.index.short(),
        "segment_labels": record.partition.labels,
        "masks": torch.from_numpy(np.packbits(record.samples.masks.numpy(), axis=1)),
        "scores": record.samples.scores,
        "mean": posterior.mean,
        "covariance": posterior.covariance,
    }
    if record.features is not None:
        tensors["features"] = record.features
    header = {name: getattr(record, name) for name in _SCALARS + _CLASSES}
    header["target"], parts = taken_apart(record.target, record.label)
    tensors |= {f"target_{name}": part for name, part in parts.items()}
    header["ends"] = record.samples.ends
    if rivals := record.samples.rivals:
        tensors |= {"rival_classes": rivals.classes, "rival_shares": rivals.shares}
    if cells := record.samples.cells:
        tensors |= {"cell_directions": cells.directions, "cell_values": cells.values}
        header["cells"] = {"grid": cells.grid, "unit": cells.unit}
    header["settings"] = asdict(record.settings)
    header["posterior"] = {name: getattr(posterior, name) for name in _POSTERIOR_SCALARS}
    if record.frame:
        header["frame"] = asdict(record.frame)
    prior = record.prior
    if isinstance(prior, Prior):
        tensors["prior_mean"] = prior.mean
        header["prior"] = {"precision": prior.precision, "noise_precision": prior.noise_precision}
    elif prior is not None:
        tensors["prior_shapes"] = prior.values
        header["prior"] = {"names": prior.names}
    tensors = {k: v.clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    # One key, as safetensors writes several in a random order.
    content = {"version": FORMAT_VERSION, "checksum": _checksum(tensors, header), "header": header}
    write_atomically(path, safetensors.torch.save(tensors, {_KEY: json.dumps(content)}))


def read(path: PathLike) -> tuple[Record, Posterior]:
    """Read what `write` wrote, or raise a ValueError naming the cause."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise ValueError(f"Cannot load {path}: no such file. Check the path.")
    try:
        # Through NumPy, as torch's reader refuses a file name that is not UTF-8.
        with safetensors.safe_open(file, "numpy") as opened:
            content = json.loads((opened.metadata() or {})[_KEY])
            version = content["version"]
            if version <= FORMAT_VERSION:
                # Copied, so that nothing stays mapped to a file that may be replaced.
                tensors = {key: torch.tensor(opened.get_tensor(key)) for key in opened.keys()}  # noqa: SIM118
                if content["checksum"] != _checksum(tensors, content["header"]):
                    raise ValueError("its checksum does not match")
                return _assemble(tensors, content["header"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot load {path}: it is damaged or is not a .baylime file ({error}). "
            "Copy it again, or explain the image anew."
        ) from error
    raise ValueError(
        f"Cannot load {path}: its format version {version} is newer than {FORMAT_VERSION}. "
        "Upgrade baylime_torch."
    )


def _checksum(tensors: dict[str, Tensor], header: dict[str, Any]) -> int:
    shapes = {key: [str(value.dtype), *value.shape] for key, value in tensors.items()}
    checksum = zlib.crc32(json.dumps([header, shapes], sort_keys=True).encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].numpy().data, checksum)
    return checksum


def _assemble(tensors: dict[str, Tensor], header: dict[str, Any]) -> tuple[Record, Posterior]:
    settings = Settings(
        **header["settings"] | {"notes": tuple(header["settings"].get("notes", ()))}
    )
    segments = Segments(tensors["segment_index"].long(), tensors["segment_labels"])
    prior: Prior | Shapes | None = None
    if "prior_mean" in tensors:
        prior = Prior(tensors["prior_mean"], **header["prior"])
    elif "prior_shapes" in tensors:
        prior = Shapes(tuple(header["prior"]["names"]), tensors["prior_shapes"])
    plain: dict[str, Any] = {name: header[name] for name in _SCALARS}
    parts = {k.removeprefix("target_"): v for k, v in tensors.items() if k.startswith("target_")}
    frame = Frame.from_dict(header["frame"]) if "frame" in header else None
    plain["target"] = put_together(header["target"], parts, frame)
    plain |= {name: Class(*header[name]) for name in _CLASSES if header.get(name)}
    record = Record(
        **plain,
        features=tensors.get("features"),
        photo=tensors["photo"],
        partition=segments,
        samples=_samples(tensors, header, len(segments), settings.output == "probability"),
        prior=prior,
        settings=settings,
        frame=frame,
    )
    return record, Posterior(tensors["mean"], tensors["covariance"], **header["posterior"])


def _samples(
    tensors: dict[str, Tensor], header: dict[str, Any], size: int, sigmoid: bool
) -> Samples:
    masks = np.unpackbits(tensors["masks"].numpy(), axis=1, count=size).astype(bool)
    rivals, cells = None, None
    if "rival_shares" in tensors:
        rivals = Rivals(tensors["rival_classes"], tensors["rival_shares"])
    if "cells" in header:
        grid, unit = tuple(header["cells"]["grid"]), header["cells"]["unit"]
        cells = Cells(grid, tensors["cell_directions"], unit, tensors["cell_values"])
    ends = header.get("ends")
    if ends is None:  # version 1 holds the whole image's output alone
        whole = torch.tensor(header["prediction"], dtype=torch.float64)
        ends = [float(whole if header["settings"]["output"] == "value" else whole.logit(1e-12))]
    return Samples(torch.from_numpy(masks), tensors["scores"], sigmoid, tuple(ends), rivals, cells)
