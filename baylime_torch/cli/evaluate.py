"""`baylime evaluate`."""

from pathlib import Path
from typing import Any

import click

from ..base import defaults
from ..base.files import first_free
from .options import Setup, with_setup


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--explainers",
    multiple=True,
    metavar="NAMES",
    help="Separated by commas; module:function for your own, and all for every built-in one. "
    "The others are compared with the first.  [default: all]",
)
@click.option(
    "--metrics",
    multiple=True,
    metavar="NAMES",
    help="Separated by commas, or all. The first orders the table.  [default: all but sensitivity]",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="[default: evaluation; or evaluation-2… if that holds results]",
)
@click.option(
    "--removal",
    type=click.Choice(defaults.FILLS),
    help="The fill that the metrics use.  [default: black to delete, blur to insert, else gray]",
)
@click.option(
    "--masks",
    metavar="FOLDER",
    help="Masks of where the objects lie, named as the images are. Adds iou and distance.",
)
@click.option("--overwrite", is_flag=True, help="Replace the results that --out holds.")
@with_setup
def evaluate(
    paths: tuple[str, ...],
    explainers: tuple[str, ...],
    metrics: tuple[str, ...],
    out: Path | None,
    removal: str | None,
    masks: str | None,
    overwrite: bool,
    setup: Setup,
) -> None:
    """Compare explainers on a model and images, and write tables and plots.

    PATH is an image, a folder, a glob, or a CSV with the columns path and target. All explainers
    get the same segments and fill, and a budget of --samples model calls.

    \b
    Explainers: baylime, baylime_no_prior, baylime_non_informative,
      baylime_partial, baylime_full, baylime_learned_trust, lime, kernel_shap,
      shapley_sampling, feature_ablation, gradcam, integrated_gradients,
      deeplift, saliency, input_x_gradient, random.
    Metrics: insertion_minus_deletion, deletion, insertion, infidelity,
      faithfulness_correlation, comprehensiveness, sufficiency, monotonicity,
      auc_tp, complexity, sparseness, sensitivity, agreement.
    """
    from ..audit.identity import preprocessing_of
    from ..evaluation import Evaluation, Row, run
    from ..evaluation.masks import masks_by_name
    from ..views.tables import printable

    folder = _folder(out, overwrite)
    methods = {n: _function(n) if ":" in n else n for n in _names(explainers, list(run.PEERS))}
    measures = _names(metrics, run.ALL_METRICS) if metrics else None
    images = run.named_images(paths)
    objects = masks_by_name(masks, (name for name, *_ in images)) if masks else None
    budget = setup.samples or defaults.SAMPLES
    asked = setup.asked(), setup.segments, budget, setup.seed, removal, setup.region, objects
    plan, explainer = run.Plan.of(methods, measures, *asked), setup.explainer()
    for line in preprocessing_of(explainer, [image[:2] for image in images[:3]]):
        click.echo(printable(line))
    folder.mkdir(parents=True, exist_ok=True)  # so that a bad folder is found before the work

    rows: list[Row] = []
    interrupted = False
    try:
        for of_image in run.each_image(explainer, images, plan):
            rows += of_image
    except KeyboardInterrupt:
        interrupted = True
        folder = folder / "interrupted" if _taken(folder) else folder
    result = Evaluation(tuple(rows), plan.metrics, removal)
    if result.by_explainer:
        result.save(folder)
        click.echo(f"{result}\n\nWrote {folder}")
    if interrupted:
        click.echo("Interrupted. Only the images that were finished are counted.", err=True)
        raise click.exceptions.Exit(130)
    if all(row.error for row in rows):
        raise click.ClickException("Every explainer failed.")
    if left_out := sum(not row.explainer for row in rows):
        raise click.ClickException(f"{left_out} of {len(images)} images were left out.")


def _names(values: tuple[str, ...], everything: list[str]) -> list[str]:
    given = [name.strip() for value in values or ["all"] for name in value.split(",")]
    return [n for name in given if name for n in (everything if name == "all" else [name])]


def _taken(folder: Path) -> bool:
    names = "per_image.csv", "summary.csv", "summary.txt", "plots/metrics.png", "plots/curves.png"
    return any((folder / name).exists() for name in names)


def _folder(out: Path | None, overwrite: bool) -> Path:
    if out is None:
        return first_free(Path("evaluation"), lambda folder: not overwrite and _taken(folder))
    if _taken(out.expanduser()) and not overwrite:
        raise ValueError(f"{out} already holds results. Give another --out, or --overwrite.")
    return out.expanduser()


def _function(spec: str) -> Any:
    from ..models.imports import imported

    with imported(spec, "explainer") as function:
        if not callable(function):
            raise ValueError(f"{spec!r} is no function. Give one of (model, x, target).")
        return function
