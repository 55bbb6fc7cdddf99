"""`baylime report`."""

from pathlib import Path

import click


@click.command()
@click.argument("results", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The site's folder.  [default: DIR/report]",
)
@click.option("--progress/--no-progress", default=None, help="[default: in a terminal]")
@click.option(
    "--all", "outdated", is_flag=True, help="Include results whose image has gone or changed."
)
def report(results: Path, out: Path | None, outdated: bool, progress: bool | None) -> None:
    """Write a gallery and a CSV summary of the explanations in DIR."""
    from ..batch.report import write_report

    made = write_report(results, out, progress=progress, processes=True, outdated=outdated)
    click.echo(f"{made.explained:,} explained, {made.failed:,} failed.")
    if made.outdated:
        click.echo(
            f"{made.outdated:,} left out, as the image has gone or changed; --all adds them."
        )
    if made.missing:
        click.echo(f"The run is not complete: at least {made.missing:,} images have no result.")
    click.echo(f"Gallery: {made.page}\nSummary: {made.table}")
