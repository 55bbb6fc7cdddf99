"""`baylime explore`."""

import shlex
import webbrowser
from pathlib import Path

import click


@click.command()
@click.argument("file", type=click.Path(path_type=Path), metavar="FILE.baylime")
@click.option("--out", type=click.Path(path_type=Path), help="[default: FILE.html]")
@click.option("--open", "show", is_flag=True, help="Show the page in a browser.")
def explore(file: Path, out: Path | None, show: bool) -> None:
    """Turn a saved explanation into one interactive HTML page. It needs no model."""
    from ..audit.folder import subject_of
    from ..results.explanation import load

    if file.expanduser().is_dir():
        raise ValueError(
            f"{file} is a folder. Name one .baylime file in it, or see them all with: "
            f"baylime report {shlex.quote(str(file))}"
        )
    explanation, name = load(file), file.name.removesuffix(".baylime")
    out = (out or file.parent).expanduser()
    page = out / f"{name}.html" if out.is_dir() or not out.suffix else out
    if page.exists() and page.samefile(file.expanduser()):
        raise ValueError(f"The page would replace {file}. Give another --out.")
    explanation.explore(page, name=name.removesuffix(f".{subject_of(explanation)}"))
    click.echo(page)
    if show:
        webbrowser.open(page.resolve().as_uri())
