"""`baylime explain`."""

from pathlib import Path

import click

from .options import Setup, example_photo, with_setup


@click.command()
@click.argument("paths", nargs=-1, metavar="PATH...")
@click.option("--example", is_flag=True, help="Explain a bundled photo of a cat.")
@click.option("--out", type=click.Path(path_type=Path), default="out", show_default=True)
@with_setup
def explain(paths: tuple[str, ...], example: bool, out: Path, setup: Setup) -> None:
    """Explain photos: write a figure and a .baylime file for each, and print its top segments."""
    photos = [*map(Path, paths), *([example_photo()] if example else [])]
    if not photos:
        raise click.UsageError("Give at least one photo, or --example.")
    explainer = setup.explainer()
    for photo in photos:
        result = explainer.explain(
            photo,
            target=setup.target,
            segments=setup.segments,
            n_samples=setup.samples,
            seed=setup.seed,
        )
        result.save(out / f"{photo.name}.baylime")
        result.plot(out / f"{photo.name}.png")
        click.echo(f"{photo}\n{result}")
