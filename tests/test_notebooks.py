"""Every notebook runs from top to bottom, on a small stand-in model."""

import os
from pathlib import Path

import nbclient
import nbformat
import pytest

TESTS = Path(__file__).parent
NOTEBOOKS = sorted((TESTS.parent / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_shows_something(path, tmp_path, monkeypatch):
    monkeypatch.setenv("BAYLIME_MODEL", "toys:small_classifier")
    for role in ("detector", "segmenter", "embedder"):
        monkeypatch.setenv(f"BAYLIME_{role.upper()}", f"toys:small_{role}")
    monkeypatch.setenv("PYTHONPATH", f"{TESTS}{os.pathsep}{TESTS.parent}")
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code), "notebooks are stored without outputs"

    nbclient.execute(notebook, cwd=tmp_path, timeout=600)

    shown = [[output.get("data", {}) for output in cell.outputs] for cell in code]
    assert any(set(data) - {"text/plain"} for cell in shown for data in cell)
    if path.stem == "quickstart":  # a plot shows once, as a cell's last value or not
        pictures = [sum("image/png" in data for data in cell) for cell in shown]
        assert pictures == [int(".plot" in cell.source) for cell in code]
