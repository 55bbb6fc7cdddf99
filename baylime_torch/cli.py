"""The `baylime` command. Commands import torch only when they run."""

import importlib
import os
import pkgutil
from typing import Any

import click

from . import commands


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Report a failure in one line. Setting BAYLIME_DEBUG shows the traceback."""
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("BAYLIME_DEBUG"):
                raise
            message = " ".join(str(error).split())
            if not isinstance(error, ValueError | OSError):
                message = f"{type(error).__name__}: {message} (BAYLIME_DEBUG=1 shows where.)"
            raise click.ClickException(message) from error


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="baylime_torch")
def main() -> None:
    """Explain an image model's predictions, with credible intervals."""


for _found in pkgutil.iter_modules(commands.__path__):
    _module = importlib.import_module(f"{commands.__name__}.{_found.name}")
    if isinstance(_command := getattr(_module, _found.name, None), click.Command):
        main.add_command(_command)
