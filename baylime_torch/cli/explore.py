"""`baylime explore`."""

import webbrowser
from pathlib import Path

import click


@click.command()
@click.argument("file", type=click.Path(path_type=Path), metavar="FILE.baylime")
@click.option("--out", type=click.Path(path_type=Path), help="[default: FILE.html]")
@click.option("--open", "show", is_flag=True, help="Show the page in a browser.")
def explore(file: Path, out: Path | None, show: bool) -> None:
    """Turn a saved explanation into one interactive HTML page. It needs no model."""
    from ..results.explanation import load

    explanation = load(file)
    name = f"{file.name.removesuffix('.baylime')}.html"
    out = (out or file.parent).expanduser()
    page = out / name if out.is_dir() or not out.suffix else out
    if page.exists() and page.samefile(file.expanduser()):
        raise ValueError(f"The page would replace {file}. Give another --out.")
    explanation.explore(page)
    click.echo(page)
    if show:
        webbrowser.open(page.resolve().as_uri())
