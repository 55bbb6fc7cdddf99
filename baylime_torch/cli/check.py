"""`baylime check`."""

from functools import partial
from pathlib import Path

import click

from .options import Setup, example_photo, with_setup


@click.command()
@click.argument("photo", required=False)
@with_setup
def check(photo: str | None, setup: Setup) -> None:
    """Try a model on one photo, and report how it is run and how long an explanation takes.

    Without PHOTO, a bundled photo of a cat is used.
    """
    from ..image.decode import read_with
    from .diagnosis import diagnose

    picture = Path(photo).expanduser() if photo else example_photo()
    read_with(picture, lambda image: None)  # so that a slip is found before the model is loaded
    explainer = setup.explainer()
    prepare = partial(explainer.prepare, picture, segments=setup.segments, region=setup.region)
    found = diagnose(explainer, prepare, setup.asked(), setup.samples)
    for name, value in found.items():
        click.echo(f"{name + ':':<16}{value}")
