"""`baylime check`."""

import click

from .options import Setup, example_photo, with_setup


@click.command()
@click.argument("photo", required=False)
@with_setup
def check(photo: str | None, setup: Setup) -> None:
    """Try a model on one photo, and report how it is run and how long an explanation takes.

    Without PHOTO, a bundled photo of a cat is used.
    """
    from ..image.decode import read_image
    from .diagnosis import diagnose

    picture = read_image(photo or example_photo())
    found = diagnose(setup.explainer(), picture, setup.target, setup.segments, setup.samples)
    for name, value in found.items():
        click.echo(f"{name + ':':<16}{value}")
