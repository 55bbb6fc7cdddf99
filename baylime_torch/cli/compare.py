"""`baylime compare`."""

from pathlib import Path

import click

from .options import site_options

_PRINTED = 5  # patterns


@click.command()
@click.argument("before", metavar="A", type=click.Path(path_type=Path))
@click.argument("after", metavar="B", type=click.Path(path_type=Path))
@site_options("B/comparison")
def compare(before: Path, after: Path, out: Path | None, progress: bool | None) -> None:
    """Show what differs between two audits of the same images, such as before and after a fix."""
    from ..batch import comparison
    from ..views.tables import printable

    made = comparison.compare(before, after, out, progress=progress)
    click.echo(made)
    for shift in [shift for shift in made.patterns if shift.size][:_PRINTED]:
        click.echo(printable(f"  {shift}"))
    if unjudged := sum(shift.verdict == "not comparable" for shift in made.patterns):
        click.echo(f"{unjudged:,} of {len(made.patterns):,} patterns could not be compared.")
    click.echo(f"Comparison: {made.page}")
