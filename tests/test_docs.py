"""The Python examples of each page run, in order, with small stand-ins for what they name."""

import json
import re
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
import pandas
import pytest
import torch
import toys
from click.testing import CliRunner
from PIL import Image
from skimage import data
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import baylime_torch as bl
from baylime_torch.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", text, re.S) for name, text in PAGES.items()}
LABELS = ["tabby", "Egyptian cat", "stop sign", "cats", "dogs", *"fghij"]


def classifier():
    return replace(toys.small_classifier(), labels=LABELS)


def load_classifier(spec="", **_):
    stand_ins = {
        "detr": toys.small_detector,
        "lraspp": toys.small_segmenter,
        "dino": toys.small_embedder,
    }
    return next((build for word, build in stand_ins.items() if word in spec), classifier)()


def make_files(code):
    """Write the photos, masks and audits that the examples read."""
    photo = Image.fromarray(data.chelsea())
    names = [
        "photos/cats/01.jpg",
        "val/cat/01.jpg",
        "val/dog/01.jpg",
        *re.findall(r'"([\w/]+\.jpg)"', code),
    ]
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        photo.save(name)
    for name in ("ear.png", "dog_mask.png"):
        photo.convert("L").point(lambda value: 255 * (value > 110)).save(name)
    for out in {"audit", "before", "after"} & set(re.findall(r'"(\w+)', code)):
        options = ["--model", "test_docs:classifier", "--samples", "16", "--no-figures"]
        assert not CliRunner().invoke(main, ["explain", "val", "--out", out, *options]).exit_code


def names_for(page):
    """Return the variables that the examples take as given."""
    model, photo = classifier(), Image.fromarray(data.chelsea())
    batch = torch.stack([model.preprocess(photo), model.preprocess(photo.rotate(90))])
    two_classes = page in ("models.md", "outputs.md")
    explainer, words = bl.BayLime(model), make_pipeline(CountVectorizer(), LogisticRegression())

    def classifier_fn(images):
        x = torch.from_numpy(images).permute(0, 3, 1, 2).float()
        return model.net(x / 255).softmax(1).detach().numpy()

    return {
        "bl": bl,
        "json": json,
        "pandas": pandas,
        "model": model,
        "explainer": explainer,
        "ex": explainer.explain(photo, n_samples=16),
        "net": toys.RedDetector() if two_classes else model.net,
        "transform": model.preprocess,
        "x": batch[0],
        "batch": batch,
        "images": batch.numpy(),
        "labels": toys.cells(64) if page == "migrating.md" else np.array([1, 2]),
        "image": data.chelsea()[:64, :64],
        "my_map": toys.noise(64, 64),
        "dataset": [(photo, 3), (photo.rotate(90), 4)],
        "clean_images": [photo, photo.rotate(90)],
        "pipeline": words.fit(["a good plot", "not good", "a bad cast"], [1, 0, 0]),
        **dict.fromkeys(["classifier_fn", "predict", "video_net"], classifier_fn),
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", sorted(name for name in EXAMPLES if EXAMPLES[name]))
def test_the_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bl, "load_classifier", load_classifier, raising=False)
    make_files("".join(EXAMPLES[page]))
    names = names_for(page)
    for number, code in enumerate(EXAMPLES[page], start=1):
        exec(compile(code, f"example {number} of {page}", "exec"), names)
        written = re.findall(r'\.(?:plot|save|explore|highlight)\("([\w.]+)"', code)
        assert all(map(Path.exists, map(Path, written)))


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        assert (folder / (file or page)).exists(), file
        titles = re.findall(r"^#+ (.*)", PAGES[Path(file or page).name], re.M) if heading else [""]
        assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_layout_page_names_every_folder_and_no_other():
    folders = {path.parent.name for path in ROOT.glob("baylime_torch/*/__init__.py")}
    rows = re.findall(r"^\| (.*?) \|", PAGES["layout.md"], re.M)
    assert set(re.findall(r"`(\w+)/`", " ".join(rows[1:]))) == folders
