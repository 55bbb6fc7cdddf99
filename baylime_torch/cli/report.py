"""`baylime report`."""

from pathlib import Path

import click

from .options import site_options

_PRINTED = 5  # classes


@click.command()
@click.argument("results", metavar="DIR", type=click.Path(path_type=Path))
@site_options("DIR/report")
@click.option(
    "--all", "outdated", is_flag=True, help="Include results whose image has gone or changed."
)
def report(results: Path, out: Path | None, outdated: bool, progress: bool | None) -> None:
    """Show what the model relies on, where it errs, and every explanation in DIR."""
    from ..batch.report import write_report
    from ..views.tables import printable

    made = write_report(results, out, progress=progress, processes=True, outdated=outdated)
    click.echo(f"{made.explained:,} explained, {made.failed:,} failed.")
    if made.outdated:
        click.echo(
            f"{made.outdated:,} left out, as the image has gone or changed; --all adds them."
        )
    if made.missing:
        click.echo(f"The run is not complete: at least {made.missing:,} images have no result.")
    if made.labelled:
        click.echo(f"{made.errors:,} of {made.labelled:,} images with a true class are errors.")
    if firsts := [pattern for pattern in made.patterns if pattern.rank == 1][:_PRINTED]:
        click.echo("What the model relies on most:")
        click.echo("\n".join(printable(f"  {pattern}") for pattern in firsts))
    click.echo(f"Gallery: {made.page}\nSummary: {made.table}")
