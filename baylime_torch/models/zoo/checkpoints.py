"""Reading the checkpoints that training scripts write, without running any code of theirs."""

import argparse
import json
import pickle
import re
import types
import zipfile
from collections import Counter, OrderedDict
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
# Where the weights are. Averaged ones come first, as in timm's own loader.
_STATES = (
    "state_dict_ema",
    "model_ema",
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "net",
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
        data_settings: Those of a Lightning data module.
    """

    path: Path
    state: dict[str, Tensor]
    versions: dict[str, Any]
    settings: dict[str, Any]
    data_settings: dict[str, Any]

    def find(self, name: str) -> Tensor | None:
        """Return the network's tensor of that name, whatever wraps the network."""
        keys = [key for key in self.state if f".{key}".endswith(f".{name}")]
        return self.state[min(keys, key=len)] if keys else None

    def unwrapped(self, expected: Mapping[str, Any]) -> tuple[dict[str, Tensor], str, list[str]]:
        """Return the network's weights, the prefix that wrappers gave them, and the other keys.

        The prefix is the one under which most of the expected names lie. What is held only for
        training is left out.
        """
        counts = Counter(
            key[: dot.end()]
            for key in self.state
            for dot in re.finditer(r"^|\.", key)
            if key[dot.end() :] in expected
        )
        prefix = max(counts, key=lambda p: (counts[p], not _for_training(p), -len(p)), default="")
        own, others = {}, []
        for key, value in self.state.items():
            name, inside = key.removeprefix(prefix), key.startswith(prefix)
            if inside and (name in expected or not _for_training(name, 1)):
                own[name] = value
            elif not inside and not _for_training(key, prefix.count(".")):
                others.append(key)
        return own, prefix, others

    def load_into(self, net: Any) -> None:
        """Load the weights, all of them, or raise a ValueError that says which do not fit."""
        if not isinstance(net, nn.Module):
            raise ValueError("Weights can be loaded only into an nn.Module. Leave them out.")
        own: Any = net.state_dict()
        found, prefix, others = self.unwrapped(own)
        state: Any = OrderedDict((k, v) for k, v in own.items() if "num_batches_tracked" in k)
        names = {_plain(key): key for key in own}
        state.update((names.get(key, key), value) for key, value in found.items())
        state._metadata = {
            name: self.versions.get(f"{prefix}{name}".rstrip("."), current)
            for name, current in getattr(own, "_metadata", {}).items()
        }
        try:
            missing, unused = net.load_state_dict(state, strict=False)
        except RuntimeError as error:
            shapes = re.findall(r"size mismatch for (\S+):", str(error))
            self.check_fit(shapes or [one_line(error)[:200]], [], [])
            raise
        self.check_fit([], missing, [*others, *(prefix + key for key in unused)])

    def check_fit(self, reshaped: list[str], missing: list[str], unused: list[str]) -> None:
        """Raise a ValueError that names the tensors which do not fit, if there are any."""
        kinds = {"of another shape": reshaped, "missing": missing, "left over": unused}
        causes = "; ".join(
            f"{kind}: {', '.join(keys[:3])}" + f" and {len(keys) - 3} more" * (len(keys) > 3)
            for kind, keys in kinds.items()
            if keys
        )
        if reshaped:
            advice = (
                "If it was trained at another input size, give that as size. Else check its name."
            )
        elif missing:
            advice = "Check its name."
        else:
            advice = (
                "What is left over may bear on the prediction. If it does not, or if mean and std "
                "can stand for it, save the network's own state_dict()."
            )
        if causes:
            raise ValueError(
                f"The weights in {self.path} do not fit the model ({causes}). {advice} For a "
                "network with parts of your own, name a function that builds it, as file.py:build."
            )


def _for_training(key: str, depth: int | None = None) -> bool:
    return any(map(_TRAINING.search, key.split(".")[:depth]))


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a safetensors file, or one from `torch.save` with `weights_only=True`."""
    path = path / "model.safetensors" if path.is_dir() else path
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
    for key in _STATES:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not all(isinstance(v, Tensor) for v in state.values()):
        raise ValueError(f"{path} is not a state dict. Save model.state_dict().")
    versions = {_plain(f"{k}.").rstrip("."): v for k, v in getattr(state, "_metadata", {}).items()}
    tensors = {_plain(key): value for key, value in state.items()}
    return Checkpoint(
        path,
        tensors,
        versions,
        _settings(saved, path),
        _values(saved.get("datamodule_hyper_parameters")),
    )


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


def _values(saved: Any) -> dict[str, Any]:
    values = saved if isinstance(saved, Mapping) else getattr(saved, "__dict__", {})
    return {name: value for name, value in values.items() if value is not None}


def _settings(saved: Mapping[str, Any], path: Path) -> dict[str, Any]:
    if values := _values(saved.get("args")) or _values(saved.get("hyper_parameters")):
        return values
    beside = path.with_name("config.json")
    if path.name in ("model.safetensors", "pytorch_model.bin") and beside.is_file():
        config = json.loads(beside.read_bytes())
        built = {"gp": config.get("global_pool"), "model_kwargs": config.get("model_args")}
        return config.get("pretrained_cfg", {}) | built | {"label_names": config.get("label_names")}
    return {}
