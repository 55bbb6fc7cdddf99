"""The `baylime` command, with a module for each subcommand. None imports torch until it runs."""

import os
from typing import Any

import click

from ..base.errors import one_line
from . import check, compare, evaluate, explain, explore, report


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
            expected = isinstance(error, ValueError | OSError)
            hint = "" if expected else " (BAYLIME_DEBUG=1 shows where.)"
            raise click.ClickException(one_line(error) + hint) from error


@click.group(
    cls=_Group,
    commands=[
        check.check,
        compare.compare,
        evaluate.evaluate,
        explain.explain,
        explore.explore,
        report.report,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="baylime_torch")
def main() -> None:
    """Explain an image model's predictions, with credible intervals."""
