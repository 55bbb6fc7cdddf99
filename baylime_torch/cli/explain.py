"""`baylime explain`."""

from dataclasses import asdict, replace
from pathlib import Path

import click

from .options import Setup, example_photo, with_setup


@click.command()
@click.argument("paths", nargs=-1, metavar="PATH...")
@click.option("--example", is_flag=True, help="Explain a bundled photo of a cat.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="[default: out; or out-2, out-3… if that holds results with other settings]",
)
@click.option(
    "--no-true-labels",
    is_flag=True,
    help="Do not take the images' true classes from their folders' names or from a list.",
)
@click.option("--figures/--no-figures", default=None, help="[default: for up to 20 images]")
@click.option(
    "--workers",
    type=click.IntRange(1, 256),
    help="Threads that decode, segment, fit and write.  [default: one a core, up to 8]",
)
@with_setup
def explain(
    paths: tuple[str, ...],
    example: bool,
    out: Path | None,
    no_true_labels: bool,
    figures: bool | None,
    workers: int | None,
    setup: Setup,
) -> None:
    """Explain images, and write a .baylime file for each.

    PATH is an image, a folder, a glob, or a CSV with the columns path, target and true_class.
    For a few images it also draws a figure and prints the top segments. The same command resumes
    an interrupted run, and shares the work under torchrun or srun.
    """
    from ..audit.ranks import count_together, find_rank
    from ..audit.sources import Item, Skipped, find_images

    if not paths and not example:
        raise click.UsageError("Give at least one image, folder or CSV, or --example.")
    skipped = Skipped()
    items = find_images(paths, skipped) if paths else []
    if example:
        photo = example_photo()
        items.append(Item(photo, f"example-{photo.name}", photo.name))
    rank = find_rank()

    from ..audit.command import Request, audit

    arguments = [*paths, *["--example"] * example]
    out = out and out.expanduser()
    options = asdict(setup) | {"true_labels": False if no_true_labels else None}
    request = Request(items, skipped, arguments, options, out, figures, workers)
    explainer = replace(setup, device=rank.device(setup.device)).explainer()
    try:
        complaint = audit(request, explainer, rank, click.echo)
    except KeyboardInterrupt as interrupt:
        click.echo(f"Interrupted. {interrupt}", err=True)
        raise click.exceptions.Exit(130) from None
    if complaint:
        click.ClickException(complaint).show()
    if count_together(rank, bool(complaint)):
        raise click.exceptions.Exit(1)
