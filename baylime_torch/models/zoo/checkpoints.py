"""Reading the checkpoints that training scripts write, without running any code of theirs."""

import argparse
import json
import pickle
import re
import types
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from ...base.errors import one_line

# Libraries whose values, such as a best score, a loss or a folder, are saved beside the weights.
_BESIDE = re.compile(
    r"(numpy|pathlib|omegaconf|typing|torchmetrics|(pytorch_)?lightning|torch\.(nn|optim)"
    r"|torchvision\.transforms)\.(?!.*AttributeDict)|collections\.defaultdict|functools\.partial"
    r"|builtins\.(dict|list|tuple|int|float|str)$"
)
# What a training module holds besides its network. Anything else may bear on the prediction.
_TRAINING = re.compile(
    r"loss|criteri|metric|accuracy|auroc|precision|recall|confusion|n_averaged"
    r"|(^|_)(crit|ce|bce|acc|f1|auc|iou|dice|ema|(class|pos)_weights?)($|_|\d)",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Weights, with what was saved about them.

    Attributes:
        path: The file.
        state: The tensors, under the names that they have there.
        versions: Each module's `_metadata`, which some need in order to load.
        settings: The training script's arguments, or the `config.json` beside a timm model.
    """

    path: Path
    state: dict[str, Tensor]
    versions: dict[str, Any]
    settings: dict[str, Any]

    def find(self, name: str) -> Tensor | None:
        """Return the network's tensor of that name, whatever wraps the network."""
        keys = [key for key in self.state if f".{key}".endswith(f".{name}")]
        return self.state[min(keys, key=len)] if keys else None

    def unwrapped(self, expected: Mapping[str, Any]) -> tuple[dict[str, Tensor], str]:
        """Return the network's own weights, and the prefix that its wrappers gave them."""
        state, prefix = self.state, ""
        while True:
            state = {
                key: value
                for key, value in state.items()
                if key in expected or not _TRAINING.search(key.partition(".")[0])
            }
            heads = {key.partition(".")[0] for key in state}
            if state.keys() & expected.keys() or not all("." in key for key in state):
                return state, prefix
            if len(heads) != 1 or any(
                key.partition(".")[0] in heads - {"model"} for key in expected
            ):
                return state, prefix
            prefix += f"{heads.pop()}."
            state = {key.partition(".")[2]: value for key, value in state.items()}

    def load_into(self, net: Any) -> None:
        """Load the weights, all of them, or raise a ValueError that says which do not fit."""
        if not isinstance(net, nn.Module):
            raise ValueError("Weights can be loaded only into an nn.Module. Leave them out.")
        own: Any = net.state_dict()
        found, prefix = self.unwrapped(own)
        state: Any = OrderedDict((k, v) for k, v in own.items() if "num_batches_tracked" in k)
        names = {_plain(key): key for key in own}
        state.update((names.get(key, key), value) for key, value in found.items())
        state._metadata = {
            name: self.versions.get(f"{prefix}{name}".rstrip("."), current)
            for name, current in getattr(own, "_metadata", {}).items()
        }
        try:
            net.load_state_dict(state)
        except RuntimeError as error:
            raise self.misfit(one_line(error).partition("state_dict for ")[2][:200]) from error

    def misfit(self, cause: str) -> ValueError:
        """Return the error for weights that belong to another network."""
        return ValueError(
            f"The weights in {self.path} do not fit the model ({cause}…). Check its name. For a "
            "network with parts of your own, name a function that builds it, as file.py:build."
        )


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a safetensors file, or one from `torch.save` with `weights_only=True`."""
    if not path.is_file():
        raise ValueError(f"Cannot read weights from {path}: no such file. Check the path.")
    try:
        saved = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else _load(path)
    except (pickle.UnpicklingError, safetensors.SafetensorError, *_DAMAGE) as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        cause = f"it holds more than tensors ({named[1]})" if named else one_line(error)[:200]
        raise ValueError(
            f"Cannot read weights from {path}: {cause}. Save model.state_dict() with "
            "safetensors or torch.save."
        ) from error
    state = saved
    for key in ("state_dict", "model_state_dict", "model_state", "model", "net"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not all(isinstance(v, Tensor) for v in state.values()):
        raise ValueError(f"{path} is not a state dict. Save model.state_dict().")
    versions = {_plain(f"{k}.").rstrip("."): v for k, v in getattr(state, "_metadata", {}).items()}
    tensors = {_plain(key): value for key, value in state.items()}
    return Checkpoint(path, tensors, versions, _settings(saved, path))


_DAMAGE = (RuntimeError, OSError, EOFError, ValueError, LookupError, TypeError)


class _Skipped:
    """Stands in for a value that is not needed, so that its own class is never imported or run."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def _load(path: Path) -> Any:
    serialization = torch.serialization
    zipped = zipfile.is_zipfile(path)
    names = serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
    allowed: list[Any] = [argparse.Namespace, types.SimpleNamespace]
    allowed += [(_Skipped, n) for n in names if _BESIDE.match(n)]
    allowed += [(dict, n) for n in names if n.endswith(".AttributeDict")]  # Lightning's
    # On leaving, torch forgets all that it was given, so the user's own entries are left out.
    with serialization.safe_globals(
        [a for a in allowed if a not in serialization.get_safe_globals()]
    ):
        return torch.load(path, map_location="cpu", weights_only=True)


def _plain(key: str) -> str:
    """Return a key without `torch.compile`'s wrapper, and with DenseNet's old dots removed."""
    key = key.replace("_orig_mod.", "")
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)", r"\1\2", key)


def _settings(saved: Mapping[str, Any], path: Path) -> dict[str, Any]:
    for key in ("args", "hyper_parameters"):
        values = getattr(saved.get(key), "__dict__", None) or saved.get(key)
        if isinstance(values, Mapping):
            return {
                k: v for k, v in values.items() if v is not None and not isinstance(v, _Skipped)
            }
    beside = path.with_name("config.json")
    if path.name in ("model.safetensors", "pytorch_model.bin") and beside.is_file():
        config = json.loads(beside.read_bytes())
        built = {"gp": config.get("global_pool"), "model_kwargs": config.get("model_args")}
        return config.get("pretrained_cfg", {}) | built | {"label_names": config.get("label_names")}
    return {}
