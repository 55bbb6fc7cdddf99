"""Which form of an image a `preprocess` is given. docs/images.md states the rules."""

import contextlib
from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor

from ..base.errors import one_line
from ..image.colours import Colours
from .arguments import Argument, Source, is_picture
from .transform import DECLARE, Transform

_WIDEST_NORMALISED = 10  # from black to white, in a photo that is scaled or normalised
_WIDEST = 1.5 * 255  # in any photo that a model takes
_FAINTEST_SCAN = 255 / 2**32


class _InDoubtError(ValueError):
    """A form does not fit, and to offer another would be a guess."""


class Feeder:
    """Settles on a form for each kind of image, and holds to it. Threads may share it.

    Args:
        transform: The user's.
        takes: What the user declared.
        channels: How many the model takes, if that is known.
    """

    def __init__(self, transform: Transform, takes: str, channels: int | None) -> None:
        self.transform, self._takes, self._channels = transform, takes, channels
        self._chosen: dict[object, tuple[str, str]] = {}

    def __call__(self, source: Source) -> tuple[Argument, Tensor, str]:
        """Return what the transform got, its (C, …) result, and the reading in words."""
        pixels = source.pixels
        kind = type(source.image), pixels.dtype, len(pixels), pixels.ndim, source.white
        if kind in self._chosen:
            form, note = self._chosen[kind]
            argument, x = self._give(source, form)
        else:
            form, note, argument, x = self._choose(source)
            self._chosen[kind] = form, note
        if source.deep:
            self._check_depth(argument, x)
        return argument, x, f"preprocess got {argument.words}{note}"

    def colours_of(self, x: Tensor) -> Colours | None:
        """Return what the transform did to colours, if it could have made this picture."""

        def measure() -> Colours | None:
            black = torch.zeros(x.shape, dtype=torch.uint8)
            try:
                argument, made, _ = self(Source(black.movedim(0, -1).squeeze(-1).numpy(), black))
            except ValueError:  # it is for other images, so the colours are told from the input
                return None
            return self.transform.colours(argument) if len(made) == len(x) else None

        return self.transform.once(("colours of", len(x)), measure)

    def _forms(self, source: Source) -> list[str]:
        """Return the forms to offer, in order. Where several in one entry fit, they must agree."""
        steps, pixels = self.transform.steps, source.pixels
        is_tensor, is_pil = isinstance(source.image, Tensor), isinstance(source.image, Image.Image)
        is_bytes = pixels.dtype == torch.uint8
        if self._takes != "auto":
            return [self._takes]
        if not is_picture(pixels):
            rgba = is_bytes and pixels.ndim == 3 and len(pixels) == 4
            as_pil = rgba and (steps.takes == "pil" or is_pil)
            return ["pil"] * as_pil + ["planes", "floats", "given"]
        given = "given" if isinstance(source.image, steps.opens) else "planes"
        if source.white is None:
            if steps.for_photos or (len(pixels) == 3 and pixels.is_floating_point()):
                raise source.no_photo()
            if source.deep and steps.takes != "tensor":  # a tensor could be scaled or not
                return [given]
            return [given, "deep" if steps.takes == "pil" else "floats"]
        if steps.for_photos and steps.takes == "pil":
            return ["pil"]
        if steps.for_photos and source.white == 1:
            return ["fractions", "bytes"]
        if steps.for_photos:
            return ["bytes", "fractions"] if is_tensor else ["bytes fractions"]
        pil, units = "pil" * (steps.takes != "tensor"), "bytes levels fractions"
        scan = "deep" * (steps.takes == "pil" and len(pixels) == 1)
        if source.white == 1:
            return [given, pil, "fractions", "levels", scan]
        if is_bytes and is_tensor:
            return [given, pil, units]
        if is_bytes:
            return [pil, "given" * (given == "given" and not is_pil), units]
        # Grey numbers may be a dark scan's. Colours, as they are, overflow unseen in ToPILImage.
        return [f"{given} {pil}", units, scan] if len(pixels) == 1 else [pil, f"{given} {units}"]

    def _choose(self, source: Source) -> tuple[str, str, Argument, Tensor]:
        """Return the form that fits, why the first did not, and what `_give` returns for it."""
        errors: list[ValueError] = []
        found: list[tuple[str, Argument, Tensor]] = []
        for entry in self._forms(source):
            for form in entry.split():
                try:
                    found.append((form, *self._give(source, form)))
                except _InDoubtError:
                    raise
                except ValueError as error:
                    errors.append(error)
            if found:
                break
        else:
            for other in errors[1:]:
                errors[0].add_note(_gist(other))
            raise errors[0]
        # An overflow or a clipping bends the colours.
        found = [one for one in found if self.transform.colours(one[1])] or found
        (form, argument, x), rival = found[0], found[-1][1]
        if not self._agree(argument, rival):
            raise ValueError(
                f"preprocess takes both {argument.words} and {rival.words}, and its results "
                f"differ. {DECLARE}."
            )
        noted = errors and not self.transform.steps.for_photos
        return form, f", because {_gist(errors[0])}" if noted else "", argument, x

    def _give(self, source: Source, form: str) -> tuple[Argument, Tensor]:
        """Run one form. A grey picture has one channel or three, as suits the model."""
        if form in ("given", "video") or not is_picture(source.pixels):
            return self._run(source, form, None)
        first = (source.white and self._channels) or len(source.pixels)
        second = 3 if first == 1 else 1
        try:
            made = self._run(source, form, first)
        except ValueError:
            if source.is_grey:
                with contextlib.suppress(ValueError):  # the first error is the one to report
                    return self._run(source, form, second)
            raise
        if self._channels not in (None, len(made[1])) and source.is_grey:  # it repeats them
            with contextlib.suppress(ValueError):
                other = self._run(source, form, second)
                return other if len(other[1]) == self._channels else made
        return made

    def _run(self, source: Source, form: str, channels: int | None) -> tuple[Argument, Tensor]:
        """Return an argument and its result, or raise a ValueError if they do not fit."""
        transform = self.transform
        argument = source.with_channels(channels).argument(form, transform.steps.device)
        x = transform.run(argument)
        if not x.is_floating_point():
            raise ValueError(
                f"preprocess returned {x.dtype} for {argument.words}. End it with a step that "
                "makes floats."
            )
        if colours := transform.colours(argument):
            self._check_units(source, argument, colours)
        return argument, x

    def _check_units(self, source: Source, argument: Argument, colours: Colours) -> None:
        """Refuse a photo whose result is about 255 times too faint or too strong for any model."""
        span, declared = float(colours.matrix.sum(1).abs().max()), self._takes != "auto"
        is_bytes, in_fractions = source.pixels.dtype == torch.uint8, argument.white == 1
        faint = span < _WIDEST_NORMALISED / 255 or (
            in_fractions and colours.black.max() < -_WIDEST_NORMALISED * span
        )
        strong = span > _WIDEST and not in_fractions and not (declared and is_bytes)
        # Grey numbers in their own units may be a scan's, however dark that is.
        scan = not is_bytes and argument.white == source.white and "PIL" not in argument.words
        scan = scan and len(source.pixels) == 1
        if scan and (declared or not source.pixels.any()):
            return
        if strong or (faint and not (scan and not in_fractions and span > _FAINTEST_SCAN)):
            raise (_InDoubtError if scan and in_fractions else ValueError)(
                f"preprocess puts black and white {span:.3g} apart in {argument.words}, so it "
                f"expects {'larger' if faint else 'smaller'} values. {DECLARE}, and let it "
                "scale that. If this is intended, pass its result with preprocessed=True."
            )

    def _agree(self, first: Argument, second: Argument) -> bool:
        """Whether two forms give one result, on a ramp from black to white."""
        if first is second:
            return True
        ramp = torch.linspace(0, 1, first.pixels.shape[-1])
        a, b = (self.transform.probe(one, lambda show: show(ramp)) for one in (first, second))
        if isinstance(a, str) or isinstance(b, str) or a.shape != b.shape:
            return False
        return bool((a - b).abs().mean() <= 0.02 * (b.max() - b.min()))

    def _check_depth(self, argument: Argument, x: Tensor) -> None:
        """Refuse a transform for photos that was given a file of more than 8 bits."""
        pixels, run = argument.pixels, self.transform.run
        if (peak := pixels.max()) <= 255:
            return
        # convert("RGB") clips at just 255. A window on a scan ends anywhere.
        for_photos = run(argument, pixels.clamp_max(255)).equal(x)
        for_photos = for_photos and not run(argument, pixels.clamp_max(254)).equal(x)
        if x.abs().max() > _WIDEST_NORMALISED:
            rise = self.transform.probe(
                replace(argument, white=255),
                lambda show: (show(torch.ones(())) - show(torch.zeros(()))).abs().max().item(),
            )
            if not isinstance(rise, str):
                scales = peak > 4095 and 0.999 < rise < _WIDEST_NORMALISED
                for_photos = for_photos or bool(scales) or rise > _WIDEST
        if for_photos:
            raise ValueError(
                f"The image's values reach {float(peak):.5g}, but preprocess is made for 8-bit "
                'photos. Say Classifier(takes="pil"), or pass bl.read_image(path), to have it '
                "scaled to 8 bits first. Or pass an array in the transform's own units."
            )


def _gist(error: ValueError) -> str:
    return one_line(error).partition(". Say ")[0]
