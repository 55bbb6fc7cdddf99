"""The `baylime` command on single photos, and the installed package."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torchvision import transforms as T
from toys import RedDetector, cells, picture

import baylime_torch as bl
from baylime_torch.cli import main

ROOT = Path(__file__).parents[1]
RED = ["--model", "toys:red_classifier", "--segments", "grid:16", "--samples", "64"]


@pytest.fixture(autouse=True)
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture().save("red.png")


def broken():
    net = RedDetector()
    net.fc.bias.data.fill_(torch.nan)
    return net


def test_explain_writes_both_files_and_prints_the_top_segments():
    run = CliRunner().invoke(main, ["explain", "red.png", *RED, "--out", "results"])
    assert run.exit_code == 0, run.output
    (saved,), (figure,) = (list(Path("results").rglob(p)) for p in ("*.baylime", "*.png"))
    result = bl.load(saved)
    assert result.top(1)[0].segment == 5 and repr(result) in run.output
    assert bl.read_image(figure).width > 1200


@pytest.mark.parametrize("command", ["explain", "check"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.png", *RED], "missing.png"),
        (["red.png", "--model", "timm:resnet5O"], "Did you mean"),
        (["red.png", *RED, "--target", "rad"], "Unknown class 'rad'"),
        (["red.png", "--model", "test_cli:broken"], "NaN"),
        (["red.png", *RED, "--segments", "watershed"], "Unknown segments"),
    ],
)
def test_errors_are_one_line(command, arguments, message):
    run = CliRunner().invoke(main, [command, *arguments])
    (line,) = run.stderr.splitlines()
    assert run.exit_code != 0 and message in line


def test_check_reports_how_the_model_is_run():
    run = CliRunner().invoke(main, ["check", "--model", "toys:small_classifier"])
    found = dict(map(str.strip, line.split(":", 1)) for line in run.stdout.splitlines())
    assert found["Input"] == "preprocess got a PIL image of mode RGB"
    assert found["Preprocessing"] == (
        "451 x 300 to 64 x 64, with 33% of the image cut off; "
        "mean (0.5, 0.5, 0.5), std (0.1, 0.1, 0.1)"
    )
    assert found["Output"] == "read as the logits of classes that exclude each other."
    assert found["Grad-CAM layer"] == "4 (7 x 7)" and found["Precision"].startswith("float32")
    assert {"Prediction", "Device", "Time"} <= found.keys()


def test_help_does_not_import_torch():
    code = (
        "import sys; from baylime_torch.cli import main\n"
        "for words in [[], *([name] for name in main.commands)]:\n"
        "    main([*words, '--help'], standalone_mode=False)\n"
        "assert not {'torch', 'numpy'} & sys.modules.keys()"
    )
    assert "--samples" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_every_public_name_exists():
    assert all(callable(getattr(bl, name)) for name in bl.__all__)


def test_a_built_wheel_holds_the_whole_package(tmp_path):
    package = ROOT / "baylime_torch"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, tmp_path / "source" / "baylime_torch", ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", "site", "./source"], check=True, capture_output=True)

    def files(folder):
        found = (f for f in folder.rglob("*") if f.is_file() and "__pycache__" not in f.parts)
        return {f.relative_to(folder) for f in found}

    assert files(tmp_path / "site" / "baylime_torch") == files(package)


def cropping():
    return bl.Classifier(RedDetector(), preprocess=T.Compose([T.CenterCrop(24), T.ToTensor()]))


CROPPING = ["--model", "test_cli:cropping", "--samples", "64"]


def save_map(name, values):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Image.fromarray(values.byte().numpy()).save(name)


def test_maps_are_files_at_the_size_of_the_photo_and_an_edit_of_one_is_seen():
    save_map("labels.png", cells())
    save_map("region.png", cells() < 8)
    np.save("prior.npy", (cells() == 5).numpy() * 0.3)
    maps = ["--segments", "labels.png", "--region", "region.png", "--prior", "prior.npy"]
    command = ["explain", "red.png", *CROPPING, *maps, "--no-figures", "--out", "results"]
    run = CliRunner().invoke(main, command)
    assert "for red.png: 32 x 32 to 24 x 24, with 44% of the image cut off" in run.output
    ex = bl.load(next(Path("results").rglob("*.baylime")))
    assert ex.segments.equal(cells().where(cells() < 8, -1)[4:28, 4:28])
    assert ex.top(1)[0].segment == 5 and ex.trust["heatmap"] > 2

    save_map("region.png", cells() < 12)
    run = CliRunner().invoke(main, command)
    assert run.exit_code and "another content in a file" in run.stderr


def test_evaluate_scores_each_image_against_its_own_mask():
    for folder, cell in (("a", 5), ("b", 10)):
        save_map(f"masks/{folder}/1.png", cells() == 5)
        save_map(f"photos/{folder}/1.bmp", torch.from_numpy(np.array(picture(cell))))
    save_map("labels.png", cells())
    command = ["evaluate", "photos", *CROPPING, "--segments", "labels.png", "--masks"]
    quick = ["--explainers", "baylime", "--metrics", "iou"]
    run = CliRunner().invoke(main, [*command, "masks", *quick])
    assert "44% of the image cut off" in run.output
    with open("evaluation/per_image.csv", encoding="utf-8-sig") as file:
        assert [float(row["iou"]) for row in csv.DictReader(file)] == [1, 0]
    for masks, message in (("masks/a", "fits both"), ("evaluation", "2 of 2 images have no mask")):
        assert message in CliRunner().invoke(main, [*command, masks, *quick]).stderr
