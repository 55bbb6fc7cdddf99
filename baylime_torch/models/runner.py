"""How a model runs: on which device, in which precision, as which copy, in what batches."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..base import devices, limits
from ..base.defaults import PRECISIONS
from ..base.devices import CPU
from ..base.errors import one_line
from . import state
from .classifier import Classifier
from .copies import Compiled, Found, private_copy, store_of, to_channels_last
from .fold import fold_batch_norms
from .forward import Forward, is_onnx, onnx_function, onnx_gpu
from .survey import Survey, checksums, digest, survey

_SMALL_MODEL = 100_000  # parameters; below this, half precision costs accuracy for little gain
_PHOTO_PIXELS = 224 * 224
_RESIZER = "GeneralizedRCNNTransform"

# A way to run the model: its name, for saying why it was given up, and what builds it.
Way = tuple[str, Callable[[], Forward]]


class Runner:
    """Offers the ways to run one model. All but `device` is for use inside `active()`."""

    def __init__(
        self,
        model: Classifier,
        device: str | torch.device | None,
        precision: str,
        batch_size: int | None,
        compile: bool,
    ) -> None:
        limits.one_of("precision", precision, PRECISIONS)
        if batch_size is not None:
            batch_size = limits.whole_number("batch_size", batch_size, 1, limits.MAX_SAMPLES)
        self.model, self.precision, self.compile = model, precision, compile
        self._asked = None if device is None else devices.checked_device(device)
        self._batch_size = batch_size
        self._net = state.unwrap(model.net)
        self._store = store_of(self._net)
        self._held = survey(None)
        self._most_rows: dict[torch.Size, int] = {}  # learned from running out of memory
        self.copyable = isinstance(self._net, nn.Module)

    @property
    def device(self) -> torch.device:
        """Where the model is meant to run: as asked, or on a GPU if it is or can go there."""
        return self._device_for(survey(self._net).placement[0])

    def _device_for(self, home: torch.device | None) -> torch.device:
        gpu = onnx_gpu(self._net) if is_onnx(self._net) and torch.cuda.is_available() else None
        if self._asked is not None:
            return self._asked
        if gpu is not None:
            return torch.device("cuda", gpu)
        return devices.checked_device(None) if self.copyable and home == CPU else home or CPU

    @contextlib.contextmanager
    def active(self, seed: int = 0) -> Iterator[None]:
        """Run in evaluation mode, seeded, in true float32, without gradients or autocast.

        All of that is undone on leaving. Copies of a model that has changed are dropped.
        """
        with state.evaluating(self._net) as held, contextlib.ExitStack() as stack:
            self._held, self._device = held, self._device_for(held.placement[0])
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(devices.true_float32())
            for kind in {"cpu", self._device.type}:
                stack.enter_context(torch.autocast(kind, enabled=False))
            stack.enter_context(self.seeded(seed))
            self._store.renew(held.stamp())
            yield

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed the generators of the CPU and of the device, and put them back afterwards."""
        device, kind = self._device, "mps" if self._device.type == "mps" else "cuda"
        with torch.random.fork_rng([] if device == CPU else [device], device_type=kind):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            elif device.type == "mps":
                torch.mps.manual_seed(seed)
            yield

    def once(self, key: Hashable, find: Callable[[], Found]) -> Found:
        """Return a finding about the model, which is made anew only when the model changes."""

        def aside() -> Found:
            with self.seeded(0):  # a random model must draw alike with and without this
                return find()

        return self._store.once(key, aside)

    def weights_digest(self) -> str:
        """Return a checksum of parameters, buffers and extra arguments, alike in every run."""
        sums = self._store.once("sums", lambda: checksums(self._held.weights))
        return digest(sums, [*self.model.forward_args, *self.model.forward_kwargs.values()])

    def batch_size(self, forward: Forward, shape: torch.Size, rows: int) -> int:
        """Return a batch size for (C, …) inputs: what fits a CPU's cache, or keeps a GPU busy."""
        onnx_on_gpu = is_onnx(self._net) and onnx_gpu(self._net) is not None
        # torchvision's detectors enlarge each image inside, until its shorter side is `min_size`.
        inner = (
            vars(m)["min_size"][-1] for m in self._held.modules if type(m).__name__ == _RESIZER
        )
        pixels = max([shape[1:].numel(), *(side**2 for side in inner)])
        photos, most = (256, 2048) if forward.device != CPU or onnx_on_gpu else (8, 256)
        size = self._batch_size or max(1, min(most, photos * _PHOTO_PIXELS // pixels))
        if forward.compiled and rows:  # only full batches run compiled, so they are made equal
            size = min(size, rows) if self._batch_size else math.ceil(rows / math.ceil(rows / size))
        return forward.fixed_batch or size

    def most_rows(self, shape: torch.Size, found: int = limits.MAX_SAMPLES) -> int:
        """Return the most inputs of a shape that fit in memory, given that `found` is a limit."""
        self._most_rows[shape] = min(found, self._most_rows.get(shape, found))
        return self._most_rows[shape]

    def own(self, x: Tensor) -> Forward:
        """Return the user's own model where it is, for (C, …) inputs like `x`."""
        home, dtype = self._held.placement
        return Forward(self.model, self._net, self._held, home or self._device, dtype or x.dtype)

    def references(self, x: Tensor) -> list[Way]:
        """Return the ways to get the model's own answers. One that was asked for comes alone."""
        own, device, free = self.own(x), self._device, self._asked is None
        if is_onnx(self._net):
            if device != CPU and (device.type, device.index) != ("cuda", onnx_gpu(self._net)):
                raise ValueError(f"The ONNX session does not run on {device}. Leave device out.")
            net = onnx_function(self._net, x)
            return [("ONNX", lambda: replace(own, net=net, dtype=torch.float32, numpy=True))]
        if self.copyable:
            moved: Way = f"A copy of the model on {device}", partial(self._copy, x, self._full)
            itself: Way = "The model itself", lambda: own
            return [itself] if own.device == device else [moved, itself][: 1 + free]
        if device != CPU and {w.device for w in self._held.weights} == {CPU}:
            raise ValueError(
                f"The device is {device}, but the function's network is on the CPU, and a "
                "function cannot be copied. Move the network there, or give the network itself."
            )
        places = [device, CPU, devices.checked_device(None)] if free else [device]
        forms = [(at, dtype, False) for at in places for dtype in (x.dtype, own.dtype)]
        forms += [(CPU, x.dtype, True)] * (CPU in places)
        return [
            (
                f"Giving the function {'NumPy arrays' if numpy else f'{dtype} on {at}'}",
                partial(replace, own, device=at, dtype=dtype, numpy=numpy),
            )
            for at, dtype, numpy in dict.fromkeys(forms)
        ]

    def tuned(self, x: Tensor, precision: str | None = None) -> list[list[Way]]:
        """Return the tuned copies, fastest first: for each precision, one for each layout."""
        if not self.copyable or not any(w.is_floating_point() for w in self._held.weights):
            return []
        precision = precision or self.precision
        first = self._fastest_dtype() if precision == "auto" else getattr(torch, precision)
        convolves = state.first_convolution(self._net)[1] == x.ndim - 1
        return [
            [
                (
                    f"A {'channels-last ' * last}copy in {str(dtype).removeprefix('torch.')}",
                    partial(self._copy, x, dtype, last),
                )
                for last in (True, False)[not convolves :]
            ]
            for dtype in dict.fromkeys([first, self._full])
        ]

    def differentiable(self, x: Tensor, reference: Forward) -> Forward:
        """Return what gradients are taken through: a private copy, if there can be one."""
        private = self.copyable and reference.device == self._device
        if private and not self.once("fault", partial(self._fault_of_copies, x)):
            return self._copy(x, self._full)
        return reference

    @property
    def _full(self) -> torch.dtype:
        double = self._held.placement[1] == torch.float64
        return devices.widest_float(self._device) if double else torch.float32

    def _fastest_dtype(self) -> torch.dtype:
        # By capability and never by timing, so that a seed gives one answer on one machine.
        size = self._store.once("size", lambda: sum(w.numel() for w in self._held.weights))
        if self._full == torch.float64 or size < _SMALL_MODEL:
            return self._full
        if self._device != CPU:
            return torch.float16
        return torch.bfloat16 if devices.cpu_has_bfloat16() else self._full

    def _fault_of_copies(self, x: Tensor) -> str:
        """Return why a copy cannot stand in for the model, or nothing if it can."""
        own, answers = self.own(x), []
        batch = x.expand(own.fixed_batch or 1, *x.shape)
        try:
            twin = private_copy(self._net)
            # The twin goes first, lest it read what the model has just left in a closure.
            for forward in (replace(own, net=twin, held=survey(twin)), own):
                with self.seeded(0):
                    leaves = tree_leaves(forward(batch.clone()))
                answers.append([leaf.float() for leaf in leaves if isinstance(leaf, Tensor)])
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            return f"The model cannot be copied and run ({one_line(error)})."
        pairs = zip(*answers, strict=False)
        same = all(a.shape == b.shape and a.allclose(b, 1e-2, 1e-4, True) for a, b in pairs)
        return "" if same else "A copy of the model does not answer as the model does."

    def _copy(self, x: Tensor, dtype: torch.dtype, last: bool | None = None) -> Forward:
        """Return a copy on the device. It is tuned if `last` says whether to be channels-last."""

        def make() -> tuple[nn.Module, Survey]:
            if fault := self.once("fault", partial(self._fault_of_copies, x)):
                raise ValueError(fault)
            net = private_copy(self._net, self._device, self._full)
            if last is not None:
                full = Forward(self.model, net, survey(net), self._device, self._full)
                fold_batch_norms(net, lambda: full(x[None].clone()))
                net = private_copy(net, self._device, dtype)
            if last:
                to_channels_last(net)
            return net, survey(net)

        key, tuned = (self._device, dtype, last), last is not None
        net, held = self.once(key, make)
        compiled = (
            self.once((key, "compiled"), lambda: Compiled(net)) if tuned and self.compile else None
        )
        return Forward(
            self.model, net, held, self._device, dtype, bool(last), False, tuned, compiled
        )
