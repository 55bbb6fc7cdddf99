"""Options that several commands share, and the objects that they describe."""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..base import defaults, limits

if TYPE_CHECKING:
    from ..explainer import BayLime
    from ..models.classifier import Classifier


def _choice(name: str, choices: tuple[str, ...], default: str | None, text: str) -> Any:
    kind = click.Choice(choices)
    return click.option(name, type=kind, default=default, show_default=True, help=text)


_PROGRESS = click.option("--progress/--no-progress", default=None, help="[default: in a terminal]")


def _only_one(_context: Any, _option: Any, values: tuple[str, ...]) -> str | None:
    if len(values) > 1:
        raise click.BadParameter("Give one, and run the command again for each other class.")
    return values[0] if values else None


_OPTIONS = [
    click.option(
        "--model",
        default=defaults.MODEL,
        show_default=True,
        metavar="SPEC",
        help="timm:NAME, torchvision:NAME, hf:REPO or module:factory.",
    ),
    click.option("--weights", metavar="FILE", help="A local state dict or training checkpoint."),
    click.option(
        "--labels", metavar="FILE", help="Class names, one per line, in order or numbered."
    ),
    click.option("--size", metavar="N|H,W", help="Of the model's input.  [default: its own]"),
    click.option(
        "--crop", metavar="SHARE|none", help="Of the shorter side, kept by a centre crop."
    ),
    click.option("--mean", metavar="R,G,B", help="Subtracted from pixels from 0 to 1."),
    click.option("--std", metavar="R,G,B", help="What they are then divided by."),
    _choice("--task", defaults.TASKS, None, "Where it differs from the model's own."),
    _choice("--returns", defaults.RETURNS, None, "What the model's outputs are."),
    click.option(
        "--target",
        metavar="CLASS",
        multiple=True,
        callback=_only_one,
        help="An index or a name.  [default: the predicted]",
    ),
    click.option("--against", metavar="CLASS", help="Explain why the target and not this class."),
    click.option("--box", metavar="X0,Y0,X1,Y1", help="Explain a detector's detection there."),
    click.option("--mask", metavar="FILE", help="Explain a segmentation of these pixels."),
    click.option("--similar-to", metavar="FILE", help="Explain an embedding's likeness to it."),
    click.option(
        "--samples",
        type=click.IntRange(min=2),
        help=f"Masks per image.  [default: {defaults.SAMPLES_WITH_CELLS} where a CNN's cells are "
        f"read, else {defaults.SAMPLES}]",
    ),
    click.option(
        "--segments",
        default=str(defaults.SEGMENTS),
        show_default=True,
        metavar="SPEC",
        help="A count; or slic, quickshift, felzenszwalb or grid, with :COUNT if wanted; or "
        "the file of a label map.",
    ),
    click.option("--region", metavar="FILE", help="A mask. Pixels outside it are never hidden."),
    click.option(
        "--prior",
        default="auto",
        show_default=True,
        metavar="SPEC",
        help="auto (Grad-CAM where it can be had), gradcam, integrated_gradients, none, or the "
        "file of a heat map.",
    ),
    _choice("--fill", defaults.FILLS, defaults.FILL, "What hidden segments show."),
    _choice("--output", defaults.OUTPUTS, "probability", "What the weights explain."),
    _choice("--estimator", defaults.ESTIMATORS, "auto", "linear is the BayLIME paper's method."),
    click.option(
        "--cells/--no-cells", default=None, help="Read a CNN cell by cell.  [default: on]"
    ),
    click.option("--kernel-width", type=float, default=defaults.KERNEL_WIDTH, show_default=True),
    click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True),
    click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]"),
    _choice("--precision", defaults.PRECISIONS, "auto", "Of the model's private copy."),
    click.option("--batch-size", type=click.IntRange(min=1), help="[default: automatic]"),
    click.option("--compile/--no-compile", default=None, help="Use torch.compile."),
    _PROGRESS,
]


@dataclass(frozen=True)
class Setup:
    """The values of the shared options."""

    model: str
    weights: str | None
    labels: str | None
    size: str | None
    crop: str | None
    mean: str | None
    std: str | None
    task: str | None
    returns: str | None
    target: str | None
    against: str | None
    box: str | None
    mask: str | None
    similar_to: str | None
    samples: int | None
    segments: str
    region: str | None
    prior: str
    fill: str
    output: str
    estimator: str
    cells: bool | None
    kernel_width: float
    seed: int
    device: str | None
    precision: str
    batch_size: int | None
    compile: bool | None
    progress: bool | None

    def asked(self) -> Any:
        """Return the target that the options ask for."""
        from ..audit.asking import target_of

        return target_of(asdict(self))

    def classifier(self) -> "Classifier":
        """Load the model."""
        from ..models.zoo import load_classifier

        return load_classifier(
            self.model,
            weights=self.weights,
            labels=self.labels,
            task=self.task,
            returns=self.returns,
            device=self.device,
            size=_numbers("--size", self.size, int),
            crop=self.crop if self.crop in (None, "none") else _numbers("--crop", self.crop, float),
            mean=_numbers("--mean", self.mean, float),
            std=_numbers("--std", self.std, float),
        )

    def explainer(self) -> "BayLime":
        """Load the model and return its explainer."""
        from ..explainer import BayLime
        from ..image.decode import read_with
        from ..image.maps import is_file, read_map
        from ..image.segments import parse_method

        # So that a slip is found before the model is loaded.
        for kind, given in (("label map", self.segments), ("heat map", self.prior)):
            if is_file(given):
                read_map(given, kind)
        for mask in filter(None, (self.region, self.mask)):
            read_map(mask, "mask")
        if self.similar_to:
            read_with(self.similar_to, lambda image: None)
        if not is_file(self.segments):
            parse_method(self.segments)
        if not is_file(self.prior):
            limits.one_of("--prior", self.prior, (*defaults.PRIORS, "none"))
        self.asked()
        return BayLime(
            self.classifier(),
            prior=None if self.prior == "none" else self.prior,
            fill=self.fill,
            output=self.output,
            kernel_width=self.kernel_width,
            estimator=self.estimator,
            cells=self.cells is not False,
            device=self.device,
            precision=self.precision,
            batch_size=self.batch_size,
            compile=bool(self.compile),
            progress=self.progress,
        )


def _numbers(option: str, text: str | None, kind: Callable[[str], float]) -> Any:
    """Return one number, or several that commas part."""
    try:
        values = [kind(part) for part in text.split(",")] if text is not None else [None]
    except ValueError:
        raise ValueError(f"{option} is {text!r}. Give a number, or several with commas.") from None
    return values if len(values) > 1 else values[0]


def with_setup(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the shared options, gathered in its `setup` argument."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(setup=Setup(**{f.name: values.pop(f.name) for f in fields(Setup)}), **values)

    decorated: Callable[..., None] = run
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def site_options(default: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that gives a command the options of one that writes a site."""
    folder = click.Path(file_okay=False, path_type=Path)
    out = click.option("--out", type=folder, help=f"The site's folder.  [default: {default}]")
    return lambda command: out(_PROGRESS(command))


def example_photo() -> Path:
    """Return the photo of a cat that scikit-image ships (Stéfan van der Walt, CC0)."""
    from importlib.resources import files

    return Path(str(files("skimage") / "data" / "chelsea.png"))
